"""Choices and defaults that the library and the command share. Nothing here imports torch."""

import datetime
import re
from typing import Literal, get_args

from .errors import ReflctrlError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
DEFAULT_MAX_TOKENS = 8192
DEFAULT_STRENGTH = -0.48
DEFAULT_MAX_BATCH = 64
DEFAULT_MAX_QUEUE = 256
DEFAULT_ACCURACY_DROP = 1.0  # points
# For templates that write the date, so that a fit or a run repeats, and resumes, on another day.
PROMPT_DATE = datetime.date(2026, 1, 1)

EngineName = Literal["local"]
Precision = Literal["auto", "bfloat16", "float16", "float32", "int8"]
Where = Literal["step", "sentence", "all-token"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
Site = Literal["attn", "mlp"]
ReadAt = Literal["delimiter", "first-token"]
Part = Literal["gsm8k", "baselines", "all-token", "layers", "position", "math500", "mmlu", "probe"]

SITES: tuple[Site, ...] = get_args(Site)
EFFORTS: tuple[Effort, ...] = get_args(Effort)
DEFAULT_EFFORT: Effort = "medium"


def require_choice(name: str, value: object, choices: object) -> None:
    """Refuse a value that is not among those of the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise ReflctrlError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


def require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ReflctrlError(f"{name} must be a whole number of at least {least}, not {value!r}")


def layer_range(text: str | None) -> range | None:
    if text is None:
        return None
    if not (ends := re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", text)):
        raise ReflctrlError(f"--layers takes a layer or a range such as 6-29, not {text!r}")
    return range(int(ends[1]), int(ends[2] or ends[1]) + 1)
