"""Questions, their answers and reasoning traces, from a benchmark or a file."""

import json
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase
from typing import Any, TypeVar

from ..errors import ReflctrlError
from ..files import digest
from .answers import gold_in
from .hub import NAMES, Split, benchmark_file, benchmark_name
from .tables import Row, read_rows

T = TypeVar("T")

INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."
_CHOICE_INSTRUCTION = INSTRUCTION.replace("answer", "answer (only the letter)")

_QUESTION_FIELDS = ("question", "problem", "prompt")
_GOLD_FIELDS = ("gold", "ground_truth", "final_answer", "answer", "target", "solution")
_RESPONSE_FIELDS = ("thinking", "reasoning", "response", "full_response", "model_answer")


@dataclass(frozen=True)
class Trace:
    """A response to a question, or its thinking alone. The tags may be there or not."""

    question: str
    response: str


@dataclass(frozen=True)
class Problem:
    id: str  # from the prompt, so that it is the same in any file and at any place
    row: int  # counted from 1
    prompt: str
    gold: str
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dataset:
    name: str
    problems: list[Problem]

    @property
    def digest(self) -> str:
        return digest(sorted(problem.id for problem in self.problems))

    def sample(
        self, limit: int | None, seed: int, shard: tuple[int, int] = (1, 1)
    ) -> list[Problem]:
        """Shuffled even when whole, so that the start of a run is a fair sample of it."""
        index, count = shard
        return sample(self.problems, limit or len(self.problems), seed)[index - 1 :: count]


def with_instruction(question: str) -> str:
    """The paper's prompt."""
    return f"{question}\n{INSTRUCTION}"


def builtin_questions() -> list[str]:
    return Path(__file__).with_name("questions.txt").read_text(encoding="utf-8").splitlines()


def load_dataset(data: str | Path, split: Split = "test", folder: Path | None = None) -> Dataset:
    """`data` is a benchmark's name or a file. `folder` holds benchmarks, in place of the hub."""
    name, path = _locate(data, split, folder)
    problems, repeats = [], Counter[str]()
    for number, row in enumerate(read_rows(path), 1):
        choices = _choices(row)
        prompt = f"{_question(row)}\n{_CHOICE_INSTRUCTION if choices else INSTRUCTION}"
        identifier = digest([prompt, repeats[prompt]])
        repeats[prompt] += 1
        problems.append(Problem(identifier, number, prompt, _gold(row, choices), choices))
    return Dataset(name, problems)


def read_questions(data: str | Path, folder: Path | None = None) -> list[str]:
    """For fitting, which needs no answers."""
    return [_question(row) for row in read_rows(_locate(data, "train", folder)[1])]


def read_traces(path: Path) -> list[Trace]:
    return [
        Trace(row.text(_QUESTION_FIELDS), row.text(_RESPONSE_FIELDS)) for row in read_rows(path)
    ]


def read_responses(path: Path) -> list[str]:
    """As `read_traces`, but a row needs no question, and its thinking may be empty."""
    return [
        "" if _holds_empty_response(row) else row.text(_RESPONSE_FIELDS) for row in read_rows(path)
    ]


def sample(items: list[T], limit: int | None, seed: int) -> list[T]:
    """A seeded sample. A larger limit gives the same items and more."""
    return items if limit is None else random.Random(seed).sample(items, len(items))[:limit]


def _holds_empty_response(row: Row) -> bool:
    return row.first(_RESPONSE_FIELDS) is None and not row.fields.keys().isdisjoint(
        _RESPONSE_FIELDS
    )


def _locate(data: str | Path, split: Split, folder: Path | None) -> tuple[str, Path]:
    if isinstance(data, str) and (name := benchmark_name(data, split)):
        return name, benchmark_file(name, folder)
    path = Path(data)
    if not path.exists():
        raise ReflctrlError(f"cannot read {data}: it is neither a file nor one of {NAMES}")
    is_split = path.stem in ("train", "validation", "dev", "test")  # which alone says nothing
    return f"{path.absolute().parent.name}/{path.name}" if is_split else path.name, path


def _question(row: Row) -> str:
    lettered = map("{}. {}".format, ascii_uppercase, _choices(row))
    return "\n".join([row.text(_QUESTION_FIELDS), *lettered])


def _choices(row: Row) -> tuple[str, ...]:
    """From a list, or from the columns A, B and so on."""
    choices: Any = row.first(("choices", "options"))
    if choices is None:
        cells = (row.first((letter,)) for letter in ascii_lowercase)
        choices = list(takewhile(lambda cell: cell is not None, cells))
    if isinstance(choices, str):
        with suppress(ValueError):
            choices = json.loads(choices)
    if not isinstance(choices, list) or len(choices) > len(ascii_uppercase):
        raise ReflctrlError(f"{row.place}: the choices must be a JSON list of at most 26")
    return tuple(map(str, choices)) if len(choices) > 1 else ()


def _gold(row: Row, choices: tuple[str, ...]) -> str:
    value = row.first(_GOLD_FIELDS)
    if value is None or isinstance(value, list | dict) or not (gold := gold_in(value)):
        raise ReflctrlError(
            f"{row.place} has no single answer in any of the fields {', '.join(_GOLD_FIELDS)}"
        )
    if not choices:
        return gold
    letters = list(ascii_uppercase[: len(choices)])
    if isinstance(value, int) and 0 <= value < len(choices):  # as on the hub
        return letters[value]
    if (letter := gold.strip("().").upper()) in letters:
        return letter
    # A digit in a table could as well be a choice's number as its text.
    is_number = gold.isdecimal() and int(gold) <= len(choices)
    if choices.count(gold) == 1 and not is_number:
        return letters[choices.index(gold)]
    raise ReflctrlError(
        f"{row.place}: the answer {gold[:40]!r} does not single out a choice; give its letter, "
        f"A to {letters[-1]}"
    )
