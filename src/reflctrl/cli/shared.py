"""The options that several commands take, and loading a model with them."""

import atexit
import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from .. import options
from ..errors import ReflctrlError
from ..reasoning.tags import Tags

if TYPE_CHECKING:
    from ..reasoner import Reasoner

Model = Annotated[str, Option(help="A hub name or a folder.")]
DirectionFile = Annotated[
    Path | None, Option(help="A file from `reflctrl fit` or `tune`. [default: the bundled one]")
]
AllowOtherModel = Annotated[
    bool, Option("--allow-other-model", help="Accept a direction fitted on other weights.")
]
Force = Annotated[bool, Option("--force", help="Replace the file if it exists.")]
Engine = Annotated[options.EngineName, Option(help="What runs the model.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. [default: the fastest]")]
Precision = Annotated[
    options.Precision, Option(help="auto is the checkpoint's; int8 is the fast choice on a CPU.")
]
Temperature = Annotated[float | None, Option(help="0 is greedy. [default: the model's own]")]
MaxTokens = Annotated[int, Option(min=1, help="The most tokens in a response.")]
DataMaxTokens = Annotated[
    int | None, Option(min=1, help="The most tokens in a response. [default: 8192; math500: 16384]")
]
Limit = Annotated[int | None, Option(min=1, help="Use a seeded sample of this many.")]
Seed = Annotated[int, Option(help="Decides the sample of questions, and the responses.")]
MaxBatch = Annotated[int, Option(min=1, help="The most responses that are written at once.")]
OwnTags = Annotated[
    tuple[str, str] | None,
    Option(metavar="OPEN CLOSE", help="The thinking tags, for a model whose tags are not known."),
]
Keywords = Annotated[
    list[str] | None,
    Option(
        "--keyword",
        metavar="WORD",
        help="Marks a reflection step, in place of the defaults. Repeatable.",
    ),
]


def listed(text: str | None) -> list[str]:
    """The items of an option that takes several, with commas between."""
    return [item for part in (text or "").split(",") if (item := part.strip())]


def check_new_file(out: Path, force: bool) -> None:
    if out.is_dir() or not out.parent.is_dir():
        raise ReflctrlError(f"--out must name a file in a folder that exists, not {out}")
    if out.exists() and not force:
        raise ReflctrlError(f"{out} exists; choose another name, or pass --force to replace it")


def load(model: str, tags: tuple[str, str] | None, **settings: Any) -> "Reasoner":
    """`reflctrl.load`, with the libraries' chatter silenced apart from download progress."""
    # Imports make millions of lasting objects, which the collector would scan for over a second.
    gc.disable()
    try:
        return _load_quietly(model, Tags(*tags) if tags else None, settings)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
        gc.enable()


def _load_quietly(model: str, tags: Tags | None, settings: dict[str, Any]) -> "Reasoner":
    import huggingface_hub.utils as hub
    from transformers.utils import logging

    from ..reasoner import load

    hub.logging.set_verbosity_error()
    logging.set_verbosity_error()
    if not hub.are_progress_bars_disabled():
        logging.disable_progress_bar()
        if sys.stderr.isatty():
            hub.enable_progress_bars()
    return load(model, tags=tags, **settings)
