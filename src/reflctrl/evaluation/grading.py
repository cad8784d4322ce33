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

_STYLED = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm|it)|mbox)\s*\{([^{}]*)\}")
_SPACING = re.compile(r"\\[,; ]|\\q?quad|~")
_DECORATION = re.compile(
    r"\\[$!()\[\]]|\\(?:left|right)\b|(?<=\\)[dt](?=frac)|\*\*|[$€£¥°]|\{(,)\}"
)

# These match text from `_plain`.
_CHOICE = re.compile(r"(?:(?:answer|option|choice)[: ])?(?:\(([a-z])\).*|([a-z])(?:[.):].*)?)")
_WORDS = re.compile(r"[^\W\d]{2}|(?![-+.]?\d)(?=.*[^\W\d]{3})[^\\=+*/^_{}]*")
_NUMBER = re.compile(
    r"(?P<digits>[-+]?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+|(?<=\d)))"
    r"(?:(?:e|\\times 10\^|\\cdot 10\^)\{?(?P<power>[-+]?\d{1,3})\}?)?"
    r"(?::00(?: ?[ap]\.?m)?|(?P<unit>(?: (?:[^\W\d]{3,}|[kcm][gml]|ft|in|lb|oz|hr))*))"
)
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SEVERAL_QUANTITIES = re.compile(r"\d [^\W\d]{2,}[ ,][^=]*\d")
# Dates, ranges, times and numerals in a base, which as maths would be sums and ratios.
_LITERAL = re.compile(r"(\d+(?:-\d+)+|\d+/\d+/\d+|\d+:\d\d|\d+(?=_))(?: ?([ap])\.?m|_\{?(\d+)\}?)?")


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
    given, right = _plain(answer.text), _plain(gold)
    if not answer.boxed and given != right:
        given = given.rpartition(" is ")[2]
    if letter := re.fullmatch(r"\(?([a-z])\)?", right):
        correct = _choice(given, choices) == letter[1]
    elif given == right or _WORDS.fullmatch(right):  # as maths, `no` would equal `on`
        correct = given == right
    elif literal := _LITERAL.fullmatch(right):
        correct = _same_literal(given, literal)
    elif answer.boxed or re.search(r"[\d$\\]", answer.text):
        correct = _same_value(answer, gold)
    else:
        return Mark(None, False)
    return Mark(answer.text, correct)


def _after_thinking(response: str) -> str:
    for tags in FAMILIES:
        if tags.close in response:
            return response.partition(tags.close)[2].replace(tags.close, "")
    return "" if any(tags.open in response for tags in FAMILIES) else response


def _plain(text: str) -> str:
    """Without what changes only its look. Spaces remain between words and numbers alone."""
    for _ in range(2):  # one style may hold another
        text = _STYLED.sub(r" \1 ", text)
    text = " ".join(_DECORATION.sub(r"\1", _SPACING.sub(" ", text)).casefold().split())
    text = re.sub(r"(\\times|\\cdot)(?=\d)", r"\1 ", text)
    return re.sub(r"(?<! is) (?=\W)|(?<=\W) (?!is )", "", text).strip("\"'").rstrip(".!")


def _choice(given: str, choices: Sequence[str]) -> str | None:
    if found := _CHOICE.fullmatch(given):
        return found[1] or found[2]
    named = [a for a, text in zip(ascii_uppercase, choices, strict=False) if _plain(text) == given]
    return named[0].lower() if len(named) == 1 else None


def _same_literal(given: str, right: re.Match[str]) -> bool:
    """A base, or the half of the day, may be left unsaid."""
    found = [*_LITERAL.finditer(given)]
    if not found:
        return given == right[1]
    pairs = zip(found[-1].groups(), right.groups(), strict=True)
    return all(a.lstrip("0") == b.lstrip("0") for a, b in pairs if a and b)


def _same_value(answer: Answer, gold: str) -> bool:
    given, right = _values(answer.text), _values(gold)
    if given and right:  # as most are, which spares them the cost of symbolic maths
        return any(abs(a - b) <= abs(b).min(1).scaleb(-6) for a in given for b in right)
    if right and answer.boxed and _SEVERAL_QUANTITIES.search(_plain(answer.text)):
        return False  # math-verify would take 2 hours 30 minutes for 2
    gold = f"{right[0]:f}" if right else gold.strip("$")
    if answer.boxed or given:
        text = f"\\boxed{{{f'{given[0]:f}' if given else answer.text}}}"
    else:  # it overlooks a number in prose that follows a currency sign or holds a LaTeX comma
        text = re.sub(r"\\[$!]|[€£¥]|\{(,)\}", r"\1", answer.text)
    return equivalent(f"\\boxed{{{gold}}}", text)


def _values(text: str) -> list[Decimal]:
    """What a number with its unit stands for. The question may have asked for millions or not."""
    if len(text) > 200 or not (found := _NUMBER.fullmatch(_plain(text))):
        return []
    value = Decimal(f"{found['digits'].replace(',', '')}e{found['power'] or 0}")
    return [value, *(value * n for word, n in _SCALES.items() if word in (found["unit"] or ""))]
