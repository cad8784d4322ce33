"""Run folders as tables, figures and a page."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import ReflctrlError
from ...files import make_folder, write_atomically
from ..arms import Arm
from ..folder import PROBE_SCORES, read_versioned
from ..study import Study, load_studies
from ..summary import Summary, summarise
from . import spreadsheets, tables
from .tables import Table

PAGE, _SUMMARY = "report.html", "summary.json"
_FILES = _SUMMARY, "summary.csv", "responses.csv", "tables.md", PAGE


@dataclass(frozen=True)
class Report:
    studies: list[tuple[Study, list[Summary]]]
    probes: list[dict[str, Any]]

    @classmethod
    def of(cls, paths: list[Path], against: str) -> "Report":
        studies, reference = load_studies(paths), Arm.named(against).name
        if not any(study.results for study in studies):
            raise ReflctrlError("no question is finished yet, so there is nothing to report")
        if not any(reference in study.results for study in studies):
            raise ReflctrlError(f"these runs have no results for {reference} to compare with")
        probes = sorted({file for path in paths for file in path.rglob(PROBE_SCORES)})
        return cls(
            [(study, summarise(study, reference)) for study in studies],
            list(map(read_versioned, probes)),
        )

    def tables(self, brief: bool = False) -> list[Table]:
        """`brief` leaves out what would not fit a terminal."""
        return [tables.controls(*each, brief) for each in self.studies] + self._paper(brief)

    def write(self, out: Path) -> None:
        from . import figures, page  # matplotlib takes a while to import

        rows = [
            {"model": study.model, "data": study.data} | summary.fields()
            for study, summaries in self.studies
            for summary in summaries
        ]
        studies = [study for study, _ in self.studies]
        sections = [(tables.controls(*each, False), figures.draw(each[0])) for each in self.studies]
        texts = (
            json.dumps(rows, indent=1),
            spreadsheets.summary(rows),
            spreadsheets.responses(studies),
            "\n".join(table.markdown() for table in self.tables()),
            page.render(sections, self._paper(brief=False), studies),
        )
        files = dict(zip(_FILES, texts, strict=True))
        files |= {f"figures/{each.file}": each.svg for _, drawn in sections for each in drawn}
        check_replaceable(out)
        for name, text in files.items():
            make_folder((out / name).parent)
            write_atomically(out / name, text.encode(errors="replace"))

    def _paper(self, brief: bool) -> list[Table]:
        studies = [study for study, _ in self.studies]
        return [*map(tables.probe, self.probes), *tables.strengths(studies, brief)]


def check_replaceable(out: Path) -> None:
    """Refuse a folder where a report would replace files that are not an earlier report's."""
    if out.exists() and not out.is_dir():
        raise ReflctrlError(f"--out must name a folder, not the file {out}")
    with suppress(OSError):
        if b'"paired_questions"' in (out / _SUMMARY).read_bytes():
            return
    if taken := [name for name in _FILES if (out / name).exists()]:
        raise ReflctrlError(f"{out / taken[0]} is not from reflctrl; choose another --out")
