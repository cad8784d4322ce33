"""A response as it arrives: tokens in, thinking and answer out."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from .chat import ChatFormat
from .phases import Phase, partial_tag
from .steps import Keywords, continues_sentence, split_steps
from .tags import FAMILIES, Tags

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Response:
    """The token counts add up to all that was generated: tags count as thinking, the stop token
    as answer."""

    thinking: str
    answer: str
    thinking_tokens: int
    answer_tokens: int
    steps: int
    reflection_steps: int
    finish_reason: FinishReason | None  # None while it is still being written
    confidence: float | None = None  # needs a probe, and the end of the thinking
    settled: tuple[float | None, ...] = ()  # the gate's last reading in each step, if it is read


class Splitter:
    """Parts streamed text into thinking and answer. Both only ever grow, and hold no tags."""

    def __init__(self, tags: Tags, phase: Phase) -> None:
        self.phase = phase
        self.thinking = self.answer = ""
        self._tags = tags
        self._thought = False
        self._held = ""  # may yet turn out to be a tag

    def feed(self, text: str, final: bool = False) -> None:
        tags, text = self._tags, self._held + text
        self._held = ""
        if self.phase is Phase.UNDECIDED:
            text = text.lstrip()
            if text.startswith(tags.open):
                self.phase, text = Phase.THINKING, text.removeprefix(tags.open)
            elif tags.open.startswith(text):
                self._held = text
                return
            else:
                self.phase = Phase.ANSWER
        if self.phase is Phase.THINKING:
            self._thought = True
            thinking, closed, text = text.partition(tags.close)
            self.thinking += thinking if closed or final else self._hold(thinking, [tags.close])
            if not closed:
                return
            self.phase = Phase.ANSWER
        # A model whose thinking was ended for it may close the block a second time.
        markup = [tags.close] * self._thought + list(tags.before_answer)
        *parts, last = re.split("|".join(map(re.escape, markup)), text) if markup else [text]
        self.answer += "".join(parts) + (last if final else self._hold(last, markup))

    def _hold(self, text: str, tags: list[str]) -> str:
        self._held = max((partial_tag(text, tag) for tag in tags), key=len, default="")
        return text.removesuffix(self._held)


def thinking_of(response: str, tags: Tags) -> tuple[str, bool]:
    """The thinking in a stored response, and whether it was closed.

    The response may come from another family, and its prompt may have held the opening tag.
    """
    tags = next((t for t in (tags, *FAMILIES) if t.open in response or t.close in response), tags)
    thinking, closed, _ = response.lstrip().removeprefix(tags.open).partition(tags.close)
    return thinking.strip(), bool(closed)


class Transcript:
    def __init__(
        self, chat: ChatFormat, phase: Phase, stop_tokens: Container[int], keywords: Keywords
    ) -> None:
        self.text = Splitter(chat.tags, phase)
        self.confidence: float | None = None
        self.lengths: list[int] = []  # of the thinking's text, at each position
        self._settled: dict[int, float] = {}  # by step
        self._chat, self._stop_tokens, self._keywords = chat, stop_tokens, keywords
        self._count = self._thinking_count = 0
        self._finish_reason: FinishReason | None = None
        # A token is decoded after the one before it, which settles its leading space.
        self._context: list[int] = []
        self._undecoded: list[int] = []

    def extend(self, tokens: Iterable[int], finish_reason: FinishReason | None = None) -> None:
        for token in tokens:
            self._count += 1
            was_thinking = self.text.phase is Phase.THINKING
            if token not in self._stop_tokens:
                self._undecoded.append(token)
                self._decode(final=False)
            self.lengths.append(len(self.text.thinking))
            if was_thinking or self.text.phase is Phase.THINKING:
                self._thinking_count = self._count
        if finish_reason:
            self._finish_reason = finish_reason
            self._decode(final=True)

    def note_settled(self, readings: Mapping[int, float]) -> None:
        """The gate's readings, by position."""
        for position, reading in readings.items():
            self._settled[len(split_steps(self.thinking_until(position))) - 1] = reading

    def thinking_until(self, position: int) -> str:
        return self.thinking_between(-1, position)

    def thinking_between(self, after: int, until: int) -> str:
        """The text of the tokens after one position, up to and including another."""
        return self.text.thinking[self.lengths[after] if after >= 0 else 0 : self.lengths[until]]

    def ends_sentence(self, position: int) -> bool:
        """For a token that ends as a sentence does, whether the text has borne that out."""
        end, thinking = self.lengths[position], self.text.thinking
        return thinking[end - 1 : end].isspace() or not continues_sentence(thinking[end : end + 1])

    def response(self) -> Response:
        steps = split_steps(self.text.thinking)
        opening = self.text.phase is Phase.UNDECIDED and self._finish_reason != "stop"
        thinking_tokens = self._count if opening else self._thinking_count
        return Response(
            thinking=self.text.thinking.strip(),
            answer=self.text.answer.strip(),
            thinking_tokens=thinking_tokens,
            answer_tokens=self._count - thinking_tokens,
            steps=len(steps),
            reflection_steps=sum(map(self._keywords.is_reflection, steps)),
            finish_reason=self._finish_reason,
            confidence=self.confidence,
            settled=tuple(map(self._settled.get, range(len(steps)))) if self._settled else (),
        )

    def _decode(self, final: bool) -> None:
        text = self._chat.decode(self._context + self._undecoded)
        if final or not text.endswith("\ufffd"):  # else a character's other bytes are to come
            self.text.feed(text[len(self._chat.decode(self._context)) :], final)
            self._context, self._undecoded = self._undecoded, []
