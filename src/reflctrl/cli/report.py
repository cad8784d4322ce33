"""`reflctrl report`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_MERGED = Path("reflctrl-report")


def report(
    folders: Annotated[list[Path], Argument(help="Run folders, or folders that hold them.")],
    out: Annotated[
        Path | None,
        Option(help=f"Where to write. [default: the folder; for several, {_MERGED}]"),
    ] = None,
    against: Annotated[
        str, Option(metavar="CONTROL", help="The control that changes are measured from.")
    ] = "unsteered",
) -> None:
    """Merge runs, print their tables, and write them as CSV, JSON and one HTML page."""
    from ..evaluation.report import PAGE, Report
    from . import display

    found = Report.of(folders, against)
    out = out or (folders[0] if len(folders) == 1 else _MERGED)
    found.write(out)  # first, since a pipe that is closed early ends the command
    for table in found.tables(brief=True):
        display.table(table)
    print(f"Wrote {out / PAGE}", file=sys.stderr)
