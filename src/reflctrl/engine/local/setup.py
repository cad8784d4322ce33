"""Readying a model for the device that it will run on."""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from ...errors import ReflctrlError
from ...options import DEFAULT_MAX_BATCH, require_count
from ...steering.direction import Direction
from ...steering.sites import Sites
from .attention import CacheTypes, LayerCache, TorchCache
from .blocks import BLOCK, blocks_for
from .cuda.graphs import Graphs
from .device import spare_memory
from .runners import OwnCacheRunner, PagedRunner, can_page
from .scheduler import Limits

Rough = Callable[[], AbstractContextManager[None]]  # switches to weights that only guess


@dataclass(frozen=True)
class Settings:
    device: torch.device
    int8: bool = False
    max_batch: int = DEFAULT_MAX_BATCH
    cache_bytes: int | None = None  # by default, most of what the device has free
    draft: bool = False

    def __post_init__(self) -> None:
        require_count("max_batch", self.max_batch, 1)
        if self.cache_bytes is not None:
            require_count("cache_bytes", self.cache_bytes, 1)
        for name, wanted in (("int8", self.int8), ("drafting", self.draft)):
            if wanted and self.device.type != "cpu":
                raise ReflctrlError(
                    f"{name} runs on the CPU only; add --device cpu, or leave it out"
                )


@dataclass(frozen=True)
class Backend:
    """What a kind of device contributes to the fast path."""

    cache: type[LayerCache]
    prompt_tokens: int  # in one pass
    graphs: bool = False
    rough: Rough | None = None
    mapped_bytes: int = 0  # weights that the system counts as free memory


@dataclass(frozen=True)
class Prepared:
    runner: PagedRunner | OwnCacheRunner
    limits: Limits
    sites: Sites
    rough: Rough | None


def warm_up(settings: Settings) -> None:
    """Start Numba, which takes most of a second, ahead of the first pass."""
    if settings.device.type == "cpu":
        from .cpu.fused import normalise

        normalise(np.ones((1, 1), np.float32), np.ones(1, np.float32), 0.0)


def prepare(model: Any, direction: Direction | None, settings: Settings) -> Prepared:
    paged = can_page(model.config)
    types = _cache_types(model, settings.int8 and paged)
    dense = all(parameter.ndim <= 2 for parameter in model.parameters())  # experts are stacked
    backend = (_on_cpu if settings.device.type == "cpu" else _on_gpu)(model, settings, paged, dense)
    sites = Sites(model, direction)

    memory = settings.cache_bytes or spare_memory(settings.device, backend.mapped_bytes)
    blocks = max(memory, 0) // (BLOCK * bytes_per_token(model.config, types))
    if not paged:
        limits = Limits(settings.max_batch, sys.maxsize, blocks, free_rows=0, share_prompts=False)
        return Prepared(OwnCacheRunner(model, sites), limits, sites, None)
    free_rows = 6 if dense else 0  # with experts, each further row reads further weights
    tokens = settings.max_batch + backend.prompt_tokens
    limits = Limits(settings.max_batch, tokens, blocks, free_rows, share_prompts=True)
    graphs = None
    if backend.graphs:
        longest = blocks_for(model.config.max_position_embeddings)
        graphs = Graphs(settings.device, max(settings.max_batch, free_rows), longest)
    new_cache = partial(backend.cache, types=types, capacity=blocks)
    runner = PagedRunner(model, sites, new_cache, blocks, graphs)
    return Prepared(runner, limits, sites, backend.rough)


def _on_cpu(model: Any, settings: Settings, paged: bool, dense: bool) -> Backend:
    # Imported here, because other devices need not wait for Numba.
    from .cpu import fused, linear
    from .cpu.attention import KernelCache
    from .cpu.pages import MappedFiles

    if settings.draft and not (paged and dense):
        raise ReflctrlError("drafting needs a model without experts, of a family on the fast path")
    files = MappedFiles()
    mapped_bytes = sum(
        weight.nbytes
        for weight in model.parameters()
        if weight in files and not (settings.int8 and weight.ndim == 2)
    )
    layers = linear.pack_model(model, settings.int8, settings.draft, keep=not paged, files=files)
    if paged and dense:
        linear.widen_activations(model)
        fused.fuse(model)
    rough = partial(linear.rough_weights, layers) if settings.draft else None
    # Longer passes gain nothing, and their activations fall out of the processor's caches.
    return Backend(KernelCache, 128, rough=rough, mapped_bytes=mapped_bytes)


def _on_gpu(model: Any, settings: Settings, paged: bool, dense: bool) -> Backend:
    try:
        model.to(settings.device)
    except torch.OutOfMemoryError as error:
        raise ReflctrlError(f"{model.name_or_path} does not fit on {settings.device}") from error
    if settings.device.type != "cuda" or not _triton_runs(settings.device):
        return Backend(TorchCache, 1024)
    from .cuda.attention import TritonCache

    return Backend(TritonCache, 1024, graphs=dense)  # routing to experts depends on the data


def _triton_runs(device: torch.device) -> bool:
    """It supports Ampere and later, and builds each kernel's launcher with a C compiler."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    generation, _ = torch.cuda.get_device_capability(device)
    return bool(generation >= 8 and compiler and find_spec("triton"))


def _cache_types(model: Any, int8: bool) -> CacheTypes:
    """A bias or a norm's weights can put outliers in keys, which one scale a head cannot hold."""
    if not int8:
        return model.dtype, model.dtype
    names = [name for name, _ in model.named_parameters()]
    outliers = any("k_proj.bias" in name or "k_norm" in name for name in names)
    return model.dtype if outliers else torch.int8, torch.int8


def bytes_per_token(config: Any, types: CacheTypes) -> int:
    config = config.get_text_config()
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    keys, values = size * types[0].itemsize, (size + -size % BLOCK) * types[1].itemsize
    scales = 8 if torch.int8 in types else 0
    return config.num_hidden_layers * heads * (keys + values + scales)
