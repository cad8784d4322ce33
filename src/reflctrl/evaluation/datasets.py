"""Questions, their answers and reasoning traces, from a benchmark or a file."""

import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from string import ascii_uppercase
from typing import Any, TypeVar

from ..errors import ReflctrlError
from ..files import digest
from .answers import gold_in
from .choices import Keyed, choices_of, right_letters
from .hub import NAMES, Split, benchmark_file, benchmark_name
from .tables import Row, read_rows

T = TypeVar("T")

INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."
_CHOICE_INSTRUCTION = INSTRUCTION.replace("answer", "answer (only the letter)")

_QUESTION_FIELDS = ("question", "problem", "prompt")
_GOLD_FIELDS = ("gold", "ground_truth", "final_answer", "answer", "target", "solution")
_THINKING_FIELDS = ("thinking", "reasoning", "reasoning_content")
_RESPONSE_FIELDS = (*_THINKING_FIELDS, "response", "full_response", "model_answer")
_LONGEST_GOLD = 200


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
    gold: str  # empty if it is not known
    choices: tuple[str, ...] = ()

    @property
    def question(self) -> str:
        """The prompt without its instruction."""
        return self.prompt.rpartition("\n")[0]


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


def load_dataset(
    data: str | Path, split: Split = "test", folder: Path | None = None, need_answers: bool = True
) -> Dataset:
    """`data` is a benchmark's name or a file. `folder` holds benchmarks, in place of the hub."""
    name, path = _locate(data, split, folder)
    rows = read_rows(path)
    texts = list(map(_question, rows))
    answered = need_answers or any(row.first(_GOLD_FIELDS) is not None for row in rows)
    golds = _golds(rows) if answered else []
    return Dataset(name, problems_of(texts, golds, map(choices_of, rows)))


def problems_of(
    questions: Iterable[str], golds: Iterable[str] = (), choices: Iterable[tuple[str, ...]] = ()
) -> list[Problem]:
    problems, repeats = [], Counter[str]()
    rows = zip(questions, chain(golds, repeat("")), chain(choices, repeat(())), strict=False)
    for number, (text, gold, offered) in enumerate(rows, 1):
        prompt = f"{text}\n{_CHOICE_INSTRUCTION if offered else INSTRUCTION}"
        problems.append(Problem(digest([prompt, repeats[prompt]]), number, prompt, gold, offered))
        repeats[prompt] += 1
    return problems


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
    lettered = map("{}. {}".format, ascii_uppercase, choices_of(row))
    return "\n".join([row.text(_QUESTION_FIELDS), *lettered])


def _golds(rows: list[Row]) -> list[str]:
    questions = [Keyed(row, choices_of(row), _answer(row)) for row in rows]
    letters = iter(right_letters([question for question in questions if question.choices]))
    return [next(letters) if choices else _gold(row, answer) for row, choices, answer in questions]


def _answer(row: Row) -> Any:
    """A blank answer is a fault in the row, and no reason to read the working instead."""
    answer = row.first(tuple(name for name in _GOLD_FIELDS if name in row.fields)[:1])
    if answer is None or isinstance(answer, list | dict):
        raise ReflctrlError(
            f"{row.place} has no single answer in a field named one of {', '.join(_GOLD_FIELDS)}"
        )
    return answer


def _gold(row: Row, answer: Any) -> str:
    if not 0 < len(gold := gold_in(answer)) <= _LONGEST_GOLD:
        raise ReflctrlError(
            f"{row.place}: a final answer has 1 to {_LONGEST_GOLD} characters; in a worked "
            "solution, box it or put it after ####"
        )
    return gold
