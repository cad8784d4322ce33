"""Showing responses in a terminal as they arrive, and tables."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from ..reasoning.steps import Keywords, split_steps

if TYPE_CHECKING:
    from ..evaluation.report import tables
    from ..reasoning.transcript import Response

Stream = Iterable[tuple[int, "Response"]]

REFLECTION_MARK = " [reflection]"
_UNBOUNDED = 200  # columns, for a file or a pipe
# A model's text must not be able to send commands to the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def single(stream: Stream, keywords: Keywords) -> "Response":
    console = Console()
    response = (_redrawing if console.is_terminal else _appending)(console, stream, keywords)
    Console(stderr=True).print(_counts(response))
    return response


def _redrawing(console: Console, stream: Stream, keywords: Keywords) -> "Response":
    """Print each paragraph once it is whole, and meanwhile redraw it as it grows."""
    printed = 0
    with Live(console=console, transient=True, auto_refresh=False) as live:
        for _, response in stream:
            paragraphs = _paragraphs(response, keywords, printed)
            growing = Text() if response.finish_reason or not paragraphs else paragraphs.pop()
            live.update(growing, refresh=True)
            for paragraph in paragraphs:
                console.print(paragraph, end="\n\n", soft_wrap=True)
            printed += len(paragraphs)
    return response


def _appending(console: Console, stream: Stream, keywords: Keywords) -> "Response":
    """A pipe cannot be redrawn, so a step gets its mark once it is whole."""
    printed = written = 0  # paragraphs, and characters of the next
    for _, response in stream:
        texts = [paragraph.plain for paragraph in _paragraphs(response, keywords, printed)]
        growing = "" if response.finish_reason or not texts else texts.pop()
        growing = growing.removesuffix(REFLECTION_MARK)
        text = "".join(f"{whole}\n\n" for whole in texts) + growing
        print(text[written:], end="", file=console.file, flush=True)
        printed, written = printed + len(texts), len(growing)
    return response


def side_by_side(stream: Stream, titles: list[str], keywords: Keywords) -> list["Response"]:
    """Follow the last lines of two responses, and then print both whole."""
    console = Console()
    latest: dict[int, Response] = {}

    def table(last_lines: int | None) -> Table:
        columns = [Column(title, ratio=1, overflow="fold") for title in titles]
        grid = Table(*columns, box=box.MINIMAL, expand=True, show_edge=False, show_footer=True)
        cells: list[RenderableType] = [Text() for _ in titles]
        for index, response in latest.items():
            columns[index].footer = _counts(response)
            cells[index] = text = Text("\n\n").join(_paragraphs(response, keywords))
            if last_lines:
                width = max(console.width // 2 - 3, 1)
                end = text[max(len(text) - last_lines * width, 0) :]
                cells[index] = Group(*list(end.wrap(console, width))[-last_lines:])
        grid.add_row(*cells)
        return grid

    with Live(console=console, transient=True, auto_refresh=False) as live:
        for index, response in stream:
            latest[index] = response
            if console.is_terminal:
                live.update(table(max(console.height - 8, 1)), refresh=True)
    console.print(table(None))
    plain, steered = latest[0], latest[1]
    if plain.thinking_tokens:
        change = steered.thinking_tokens / plain.thinking_tokens - 1
        console.print(
            f"\nThinking tokens: {plain.thinking_tokens} unsteered, {steered.thinking_tokens} "
            f"steered ({change:+z.0%} in this one sample)",
            highlight=False,
        )
    return [plain, steered]


def table(contents: "tables.Table") -> None:
    def plain(text: str, style: str = "") -> Text:
        return Text(_CONTROL_CHARACTERS.sub("", text), style)

    console = Console()
    if not console.is_terminal:
        console.width = _UNBOUNDED
    columns = (Column(plain(name), overflow="fold") for name in contents.header)
    grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in contents.rows:
        grid.add_row(*map(plain, row))
    console.print(plain(contents.title, "bold"), grid, sep="\n")
    console.print(plain(contents.note + "\n", "dim"), width=100)


def _paragraphs(response: "Response", keywords: Keywords, skip: int = 0) -> list[Text]:
    """The steps and then the answer's paragraphs, apart from the first `skip`."""
    steps = split_steps(response.thinking)
    answer = f"Answer:\n{response.answer}".split("\n\n") if response.answer else []
    paragraphs = []
    for index, words in list(enumerate(steps + answer))[skip:]:
        words = _CONTROL_CHARACTERS.sub("", words)
        if index >= len(steps):
            paragraphs.append(Text(words))
        elif keywords.is_reflection(words):
            paragraphs.append(Text.assemble(words, (REFLECTION_MARK, "bold"), style="yellow"))
        else:
            paragraphs.append(Text(words, style="dim"))
    return paragraphs


def _counts(response: "Response") -> Text:
    cut_off = "\nCut off at the token limit" if response.finish_reason == "length" else ""
    sure = "" if response.confidence is None else f"\nConfidence {response.confidence:.2f}"
    return Text(
        f"{response.thinking_tokens} thinking tokens, {response.answer_tokens} answer tokens\n"
        f"{response.steps} steps, {response.reflection_steps} with reflection{sure}{cut_off}",
        style="bold",
    )
