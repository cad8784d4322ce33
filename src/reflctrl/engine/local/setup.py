"""Readying a model for the device that it will run on."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...errors import ReflctrlError
from ...options import require_count
from . import attention
from .blocks import BLOCK
from .device import spare_memory
from .runners import OwnCacheRunner, PagedRunner, can_page
from .scheduler import Limits

Rough = Callable[[], AbstractContextManager[None]]  # switches to weights that only guess


@dataclass(frozen=True)
class Settings:
    device: torch.device
    int8: bool = False
    max_batch: int = 64
    cache_bytes: int | None = None  # by default, most of what the device has free
    draft: bool | None = None  # by default, where it pays

    def __post_init__(self) -> None:
        require_count("max_batch", self.max_batch, 1)
        if self.cache_bytes is not None:
            require_count("cache_bytes", self.cache_bytes, 1)
        if self.int8 and self.device.type != "cpu":
            raise ReflctrlError("int8 runs on the CPU only; add --device cpu, or leave it out")


def prepare(
    model: Any, settings: Settings
) -> tuple[PagedRunner | OwnCacheRunner, Limits, Rough | None]:
    dtype, paged = model.dtype, can_page(model.config)
    dense = all(parameter.ndim <= 2 for parameter in model.parameters())  # experts are stacked
    attend, rough = attention.attend, None
    if settings.device.type == "cpu":
        # Imported here, because other devices need not wait for Numba.
        from .cpu import attention as kernel
        from .cpu import linear

        attend = kernel.attend
        drafts = paged and dense and _wants_drafts(model, settings)
        layers = linear.pack_model(model, settings.int8, with_rough=drafts, keep=not paged)
        if paged and dense:
            linear.widen_activations(model)
        if drafts:
            rough = partial(linear.rough_weights, layers)
    else:
        try:
            model.to(settings.device)
        except torch.OutOfMemoryError as error:
            raise ReflctrlError(
                f"{model.name_or_path} does not fit on {settings.device}"
            ) from error

    memory = settings.cache_bytes or spare_memory(settings.device)
    blocks = max(memory, 0) // (BLOCK * _values_per_token(model.config) * dtype.itemsize)
    if not paged:
        limits = Limits(settings.max_batch, sys.maxsize, blocks, free_rows=0, share_prompts=False)
        return OwnCacheRunner(model), limits, None
    # On a CPU, longer passes gain nothing and their activations fall out of its caches.
    tokens = settings.max_batch + (128 if settings.device.type == "cpu" else 1024)
    free_rows = 6 if dense else 0  # with experts, each further row reads further weights
    limits = Limits(settings.max_batch, tokens, blocks, free_rows, share_prompts=True)
    return PagedRunner(model, attend, dtype, blocks), limits, rough


def _wants_drafts(model: Any, settings: Settings) -> bool:
    """Drafts pay where a pass waits on the weights, and need room for a quarter as many again."""
    if settings.draft is not None:
        return settings.draft
    size = sum(parameter.nbytes for parameter in model.parameters())
    return not settings.int8 and size > 1e9 and spare_memory(settings.device) > 1.5 * size


def _values_per_token(config: Any) -> int:
    config = config.get_text_config()
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return config.num_hidden_layers * heads * (2 * size + -size % BLOCK)
