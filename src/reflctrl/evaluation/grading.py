"""Whether a response gives the right answer."""

import re
from collections.abc import Sequence
from decimal import Decimal
from string import ascii_uppercase
from typing import NamedTuple

from ..errors import ReflctrlError
from ..reasoning.tags import FAMILIES
from .answers import Answer, final_answer, gold_in
from .equivalence import equivalent

_STYLE = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm|it)|mbox)\b|[{}*$\\]")
_WORDS = re.compile(r"[^\W\d_](?:[^\W\d_][^=+*/^_]*)?")  # one letter, or a start of two
_LETTER = re.compile(r"(?:(?:option|choice) )?\(?([a-z])(?:[.):] .*|\)?)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+|(?<=\d))(?:e[-+]?\d{1,3})?")
_DECORATION = re.compile(r"\\[$!, ]|\$")
_PROSE_NOISE = re.compile(r"\\[$!]|[€£]|\{(,)\}")
_MATHS = re.compile(r"[\d$\\]")


class Mark(NamedTuple):
    given: str | None  # None if the response gives no answer
    correct: bool


def grade(response_text: str, gold: str | float) -> bool:
    """Whether the final answer of a response equals `gold`. What the thinking says does not count.

    `gold` is a number, LaTeX, a choice's letter or plain words.
    """
    if gold is None or not (gold := gold_in(gold)):
        raise ReflctrlError("the gold answer is empty")
    return mark(_after_thinking(response_text), gold).correct


def mark(text: str, gold: str, choices: Sequence[str] = (), cut_off: bool = False) -> Mark:
    """Grade the part of a response that follows its thinking."""
    answer = final_answer(text)
    if answer is None or (cut_off and not answer.boxed):  # where it broke off is no conclusion
        return Mark(None, False)
    if _WORDS.fullmatch(_plain(gold).strip("()")) and not re.search(r"\\(?!text|mbox)", gold):
        return Mark(answer.text, _says(answer, gold, choices))
    if not answer.boxed and not _MATHS.search(answer.text):
        return Mark(None, False)
    return Mark(answer.text, _equals(answer, gold))


def _after_thinking(response: str) -> str:
    for tags in FAMILIES:
        if tags.close in response:
            return response.partition(tags.close)[2].replace(tags.close, "")
    return "" if any(tags.open in response for tags in FAMILIES) else response


def _plain(text: str) -> str:
    return " ".join(_STYLE.sub("", text).casefold().split()).strip(" .!\"'")


def _says(answer: Answer, gold: str, choices: Sequence[str]) -> bool:
    """Compared as text, since as maths `no` would be the same product as `on`."""
    given, gold = _plain(answer.text), _plain(gold)
    if not answer.boxed and given != gold:
        given = given.rpartition(" is ")[2]
    if not (right := _LETTER.fullmatch(gold)):
        return given == gold
    if letter := _LETTER.fullmatch(given):
        return letter[1] == right[1]
    named = [a for a, text in zip(ascii_uppercase, choices, strict=False) if _plain(text) == given]
    return named == [right[1].upper()]


def _equals(answer: Answer, gold: str) -> bool:
    given, right = _number(answer.text), _number(gold)
    if answer.text == gold:
        return True
    # Most answers end here, without the cost of symbolic maths, which forgives rounding.
    if given is not None and right is not None and (given == right or abs(given - right) > 1e-5):
        return given == right
    gold = gold.strip("$") if right is None else f"{right:f}"
    text = answer.text if given is None else f"{given:f}"
    # In prose, math-verify overlooks a number that follows a currency sign or holds a LaTeX comma.
    text = f"\\boxed{{{text}}}" if answer.boxed else _PROSE_NOISE.sub(r"\1", text)
    return equivalent(f"\\boxed{{{gold}}}", text)


def _number(text: str) -> Decimal | None:
    text = _DECORATION.sub("", text).replace("{,}", ",").strip()
    return Decimal(text.replace(",", "")) if len(text) < 200 and _NUMBER.fullmatch(text) else None
