"""Results as JSON lines, and as Markdown tables."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append(path: Path, row: dict) -> None:
    with path.open("a") as file:
        print(json.dumps(row), file=file)


def spread(values: Iterable[float], digits: int = 2) -> str:
    """The median, and the range."""
    values = sorted(values)
    if len(values) < 2:
        return "".join(f"{value:.{digits}f}" for value in values)
    middle = statistics.median(values)
    return f"{middle:.{digits}f} ({values[0]:.{digits}f} to {values[-1]:.{digits}f})"


def table(header: list[str], rows: list[list]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
