"""The rows of a JSON, JSON lines, CSV, TSV or Parquet file."""

import csv
import io
import json
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from ..errors import ReflctrlError, first_line

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


@dataclass(frozen=True)
class Row:
    place: str  # for messages
    fields: dict[str, Any]  # by name in lower case

    def first(self, names: tuple[str, ...]) -> Any:
        """The value of the first of these fields that is not blank, or None."""
        for value in map(self.fields.get, names):
            if value is not None and str(value).strip() and value == value:  # NaN is blank too
                return value.replace("\r\n", "\n") if isinstance(value, str) else value
        return None

    def text(self, names: tuple[str, ...]) -> str:
        for name in names:
            if isinstance(value := self.first((name,)), str):
                return value
        raise ReflctrlError(f"{self.place} has no text in any of the fields {', '.join(names)}")


def read_rows(path: Path) -> list[Row]:
    """Cells of a CSV stay text, so that `004` and `NA` keep their meaning."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            records = _parquet(path)
        elif suffix in _DELIMITERS:
            records = _delimited(path, _DELIMITERS[suffix])
        else:
            records = _json(path)
    except OSError as error:
        raise ReflctrlError(f"cannot read {path}: {error.strerror or first_line(error)}") from error
    except UnicodeDecodeError as error:
        raise ReflctrlError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if not records:
        raise ReflctrlError(f"{path} has no rows")
    return [Row(f"{path}, {place}", _by_lower_case(record)) for place, record in records]


def _by_lower_case(record: Any) -> dict[str, Any]:
    return {k.strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else {}


def _numbered(records: list[Any]) -> list[tuple[str, Any]]:
    return [(f"row {number}", record) for number, record in enumerate(records, 1)]


def _parquet(path: Path) -> list[tuple[str, Any]]:
    from pyarrow import ArrowException, parquet  # slow to import

    try:
        with path.open("rb") as file:
            return _numbered(parquet.ParquetFile(file).read().to_pylist())
    except ArrowException as error:
        raise ReflctrlError(f"cannot read {path} as Parquet: {first_line(error)}") from error


def _json(path: Path) -> list[tuple[str, Any]]:
    def parse(text: str, start: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise ReflctrlError(
                f"{path}, line {start + error.lineno - 1}: expected a JSON array or JSON lines "
                f"({error.msg}); a table's name must end in .csv, .tsv or .parquet"
            ) from error

    text = path.read_text(encoding="utf-8-sig")
    if text.lstrip().startswith("["):
        return _numbered(parse(text, 1))
    lines = enumerate(text.split("\n"), 1)
    return [(f"line {number}", parse(line, number)) for number, line in lines if line.strip()]


def _delimited(path: Path, delimiter: str) -> list[tuple[str, Any]]:
    text = path.read_text(encoding="utf-8-sig")
    csv.field_size_limit(max(len(text), csv.field_size_limit()))  # a trace can exceed the default
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    try:
        lines = [(f"line {reader.line_num}", cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise ReflctrlError(f"{path}, line {reader.line_num}: bad quoting ({error})") from error
    if all(_is_multiple_choice(cells) for _, cells in lines):
        return [
            (place, {"question": question, "choices": choices, "answer": letter})
            for place, (question, *choices, letter) in lines
        ]
    (_, header), *lines = lines
    names = [name.strip().lower() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ReflctrlError(f"{path} has two columns named {repeated[0][:40]!r}")
    for place, cells in lines:
        if "".join(cells[len(header) :]).strip():
            raise ReflctrlError(
                f"{path}, {place} has more cells than the header; quote a cell that holds "
                f"{delimiter!r}"
            )
    return [(place, dict(zip(header, cells, strict=False))) for place, cells in lines]


def _is_multiple_choice(cells: list[str]) -> bool:
    """MMLU's own files have no header: the question, the choices, and the right one's letter."""
    return len(cells) > 3 and cells[-1].strip() in list(ascii_uppercase[: len(cells) - 2])
