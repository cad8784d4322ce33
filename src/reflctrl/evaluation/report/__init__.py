"""Run folders as tables, figures and a page."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import ReflctrlError, first_line
from ...files import write_atomically, writing
from ..arms import Arm
from ..folder import PROBE_SCORES
from ..study import Study, load_studies
from ..summary import Summary, summarise
from . import spreadsheets, tables
from .tables import Table

PAGE = "report.html"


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
            [(study, summarise(study, reference)) for study in studies], list(map(_read, probes))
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
        files = {
            "summary.json": json.dumps(rows, indent=1),
            "summary.csv": spreadsheets.summary(rows),
            "responses.csv": spreadsheets.responses(studies),
            "tables.md": "\n".join(table.markdown() for table in self.tables()),
            **{f"figures/{f.file}": f.svg for _, drawn in sections for f in drawn},
            PAGE: page.render(sections, self._paper(brief=False), studies),
        }
        for name, text in files.items():
            with writing(out):
                (out / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(out / name, text.encode(errors="replace"))

    def _paper(self, brief: bool) -> list[Table]:
        return [*map(tables.probe, self.probes), *tables.strengths(self.studies, brief)]


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ReflctrlError(f"cannot read {path}: {first_line(error)}") from error
