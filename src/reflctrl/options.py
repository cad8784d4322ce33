"""Choices and defaults that the library and the command share. Nothing here imports torch."""

from typing import Literal, get_args

from .errors import ReflctrlError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
DEFAULT_MAX_TOKENS = 8192
DEFAULT_STRENGTH = -0.48

EngineName = Literal["local"]
Precision = Literal["auto", "bfloat16", "float16", "float32", "int8"]
Where = Literal["step", "all-token"]
Site = Literal["attn", "mlp"]
ReadAt = Literal["delimiter", "first-token"]

SITES: tuple[Site, ...] = get_args(Site)


def require_choice(name: str, value: object, choices: object) -> None:
    """Refuse a value that is not among those of the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise ReflctrlError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


def require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ReflctrlError(f"{name} must be a whole number of at least {least}, not {value!r}")
