"""The `reflctrl` command. Commands import torch only when they run, so that help is instant."""

import sys

import typer

from ..errors import ReflctrlError
from .analyze import analyze
from .ask import ask
from .evaluate import evaluate
from .fit import fit
from .probe import probe
from .report import report
from .reproduce import reproduce
from .serve import serve
from .tune import tune

app = typer.Typer(
    help="A dial for self-reflection in open reasoning models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(ask)
app.command()(fit)
app.command()(tune)
app.command("eval")(evaluate)
app.command()(report)
app.command()(probe)
app.command()(analyze)
app.command()(reproduce)
app.command()(serve)


def main() -> None:
    try:
        app(prog_name="reflctrl")
    except ReflctrlError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
