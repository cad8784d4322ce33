"""Multiple-choice questions in a file: their choices, and which is right."""

import json
from contextlib import suppress
from itertools import takewhile
from string import ascii_uppercase
from typing import Any, NamedTuple

from ..errors import ReflctrlError
from .tables import Row

_COLUMNS = ("{}", "option_{}", "option {}", "choice_{}", "choice {}")


class Keyed(NamedTuple):
    row: Row
    choices: tuple[str, ...]
    answer: Any


def choices_of(row: Row) -> tuple[str, ...]:
    """From a list, or from a column for each letter."""
    choices: Any = row.first(("choices", "options"))
    if choices is None:
        columns = (tuple(name.format(a.lower()) for name in _COLUMNS) for a in ascii_uppercase)
        choices = list(takewhile(lambda cell: cell is not None, map(row.first, columns)))
    if isinstance(choices, str):
        with suppress(ValueError):
            choices = json.loads(choices)
    if not isinstance(choices, list) or len(choices) > len(ascii_uppercase):
        raise ReflctrlError(f"{row.place}: the choices must be a JSON list of at most 26")
    return tuple(map(str, choices)) if len(choices) > 1 else ()


def right_letters(questions: list[Keyed]) -> list[str]:
    """All of a file's answers are read one way, since a lone `2` or `A` could be read in two."""
    ways = [_by_index, _by_letter]
    # Small numbers throughout could as well count the choices, from 0 or from 1, as quote them.
    if not all(str(q.answer) in map(str, range(len(q.choices) + 1)) for q in questions):
        ways.append(_by_text)
    best = min(([way(q) for q in questions] for way in ways), key=lambda found: found.count(None))
    for question, index in zip(questions, best, strict=True):
        if index is None:
            raise ReflctrlError(
                f"{question.row.place}: the answer {str(question.answer)[:40]!r} does not single "
                "out a choice; give every answer as its choice's letter"
            )
    return [ascii_uppercase[index] for index in best if index is not None]


def _by_index(question: Keyed) -> int | None:
    _, choices, answer = question
    return answer if type(answer) is int and 0 <= answer < len(choices) else None


def _by_letter(question: Keyed) -> int | None:
    letter, letters = str(question.answer).strip("(). ").upper(), list(ascii_uppercase)
    return letters.index(letter) if letter in letters[: len(question.choices)] else None


def _by_text(question: Keyed) -> int | None:
    text, *choices = (str(each).strip().casefold() for each in (question.answer, *question.choices))
    return choices.index(text) if choices.count(text) == 1 else None
