"""Results as CSV."""

import csv
import io
import re
from typing import Any

from ..study import Study

_FORMULA = re.compile(r"\s*[=+\-@\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(?:\.\d+)?")


def summary(rows: list[dict[str, Any]]) -> str:
    """An interval becomes two columns."""

    def flat(row: dict[str, Any]) -> dict[str, Any]:
        cells = {}
        for name, value in row.items():
            if (measure := name.removesuffix("_interval")) == name:
                cells[name] = value
            else:
                cells[f"{measure}_low"], cells[f"{measure}_high"] = value or (None, None)
        return cells

    return _csv(list(map(flat, rows)))


def responses(studies: list[Study]) -> str:
    rows = []
    for study in studies:
        for control, questions in study.results.items():
            for question, results in questions.items():
                place = {"model": study.model, "data": study.data, "control": control}
                place |= {"question": question, **study.manifest.questions[question]}
                rows += [place | {"sample": n} | vars(result) for n, result in enumerate(results)]
    return _csv(rows)


def _csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(name for row in rows for name in row).keys())
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. An apostrophe keeps it text."""
    risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell
