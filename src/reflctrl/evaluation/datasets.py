"""Reading questions and reasoning traces."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..errors import ReflctrlError

T = TypeVar("T")

INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."

_QUESTION_FIELDS = ("question", "problem", "prompt")
_RESPONSE_FIELDS = ("thinking", "reasoning", "response", "full_response", "model_answer")


@dataclass(frozen=True)
class Trace:
    """A response to a question, or its thinking alone. The tags may be there or not."""

    question: str
    response: str


def with_instruction(question: str) -> str:
    """The paper's prompt."""
    return f"{question}\n{INSTRUCTION}"


def builtin_questions() -> list[str]:
    return Path(__file__).with_name("questions.txt").read_text(encoding="utf-8").splitlines()


def read_questions(path: Path) -> list[str]:
    return [_text(row, _QUESTION_FIELDS, place) for place, row in _rows(path)]


def read_traces(path: Path) -> list[Trace]:
    return [
        Trace(_text(row, _QUESTION_FIELDS, place), _text(row, _RESPONSE_FIELDS, place))
        for place, row in _rows(path)
    ]


def sample(items: list[T], limit: int | None, seed: int) -> list[T]:
    """A seeded sample. A larger limit gives the same items and more."""
    return items if limit is None else random.Random(seed).sample(items, len(items))[:limit]


def _rows(path: Path) -> list[tuple[str, Any]]:
    """The rows of a JSON array or of JSON lines, each with its place for messages."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ReflctrlError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ReflctrlError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if text.lstrip().startswith("["):
        rows = [(f"{path}, row {n}", row) for n, row in enumerate(_parse(text, path, 1), 1)]
    else:
        lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        rows = [(f"{path}, line {n}", _parse(line, path, n)) for n, line in lines]
    if not rows:
        raise ReflctrlError(f"{path} has no rows")
    return rows


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ReflctrlError(
            f"{path}, line {first_line + error.lineno - 1}: expected a JSON array or JSON lines "
            f"({error.msg})"
        ) from error


def _text(row: Any, names: tuple[str, ...], place: str) -> str:
    fields = {key.strip().lower(): v for key, v in row.items()} if isinstance(row, dict) else {}
    for name in names:
        if isinstance(value := fields.get(name), str) and value.strip():
            return value.replace("\r\n", "\n")
    raise ReflctrlError(f"{place} has no text in any of the fields {', '.join(names)}")
