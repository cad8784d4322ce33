"""Grouped-query attention that reads the block cache where it lies.

The query heads that share a key head form the rows of one tile, so keys and values are read once
a group and never copied.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import njit, prange, types
from numba.extending import intrinsic
from torch import Tensor

from ..attention import Scoring
from ..cache import LayerCache, Layout
from .floats import add_tile, address
from .simd import PANEL, TILE_ROWS, bits, use_torch_threads

# Enough to vectorise sums. Infinities must keep their meaning: "no sink" is a sink of -inf.
_FAST = {"reassoc", "contract", "nsz", "nnan"}


def attend(queries: Tensor, cache: LayerCache, layout: Layout, scoring: Scoring) -> Tensor:
    """`[tokens, heads, size]` in and out."""
    tokens, heads, size = queries.shape
    out = torch.zeros(tokens, heads, cache.values.shape[3], dtype=torch.float32)
    sinks = torch.full((heads,), -torch.inf) if scoring.sinks is None else scoring.sinks
    _attend(
        (queries.float() * scoring.scale).contiguous().numpy(),
        bits(cache.keys),
        bits(cache.values),
        layout.tables.numpy(),
        layout.owners.numpy(),
        layout.positions.numpy(),
        scoring.window or 1 << 62,
        float(scoring.softcap or 0),
        sinks.detach().float().numpy(),
        out.numpy(),
        use_torch_threads(),
    )
    return out[..., :size].to(queries.dtype)


@njit(parallel=True, cache=True, nogil=True)
def _attend(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    tables: np.ndarray,
    owners: np.ndarray,
    positions: np.ndarray,
    window: int,
    softcap: float,
    sinks: np.ndarray,
    out: np.ndarray,
    threads: int,
) -> None:
    tokens, heads, size = queries.shape
    _, key_heads, block, width = values.shape
    group, item = heads // key_heads, keys.itemsize
    for thread in prange(threads):
        scores = np.empty((TILE_ROWS, tables.shape[1] * block), np.float32)
        scores_size = scores.shape[1] * 4
        # Jobs are dealt out in turn, because their lengths differ.
        for job in range(np.int64(thread), tokens * key_heads, threads):
            key_head, token = divmod(job, tokens)
            table, end = tables[owners[token]], positions[token] + 1
            start = max(0, end - window)
            first, last = start // block, (end - 1) // block
            for head in range(key_head * group, (key_head + 1) * group, TILE_ROWS):
                rows = min(TILE_ROWS, (key_head + 1) * group - head)
                scores[:rows, first * block : (last + 1) * block] = 0
                for index in range(first, last + 1):
                    here = _block_at(keys, table[index], key_head)
                    ahead = _block_at(keys, table[min(index + 1, last)], key_head)
                    for column in range(0, block, PANEL):
                        add_tile(
                            keys,
                            rows,
                            size,
                            (address(queries) + (token * heads + head) * size * 4, size * 4),
                            (here + column * item, block * item),
                            (address(scores) + (index * block + column) * 4, scores_size),
                            (ahead + column * size * item, PANEL * item),
                        )
                for row in range(rows):
                    _softmax(scores[row, start:end], softcap, sinks[head + row])
                for index in range(first, last + 1):
                    low, high = max(start, index * block), min(end, (index + 1) * block)
                    here = _block_at(values, table[index], key_head) + low % block * width * item
                    ahead = _block_at(values, table[min(index + 1, last)], key_head)
                    for column in range(0, width, PANEL):
                        add_tile(
                            values,
                            rows,
                            high - low,
                            (address(scores) + low * 4, scores_size),
                            (here + column * item, width * item),
                            (
                                address(out) + ((token * heads + head) * width + column) * 4,
                                width * 4,
                            ),
                            (ahead + column * block * item, PANEL * item),
                        )


@njit(inline="always")
def _block_at(storage: np.ndarray, block: int, head: int) -> np.int64:
    return address(storage) + block * storage.strides[0] + head * storage.strides[1]


@njit(fastmath=_FAST)
def _softmax(scores: np.ndarray, softcap: float, sink: np.float32) -> None:
    if softcap:
        for i in range(len(scores)):
            scores[i] = softcap * math.tanh(scores[i] / softcap)
    top = sink
    for i in range(len(scores)):
        top = scores[i] if scores[i] > top else top
    total = np.exp(sink - top)
    for i in range(len(scores)):
        scores[i] = _exp(scores[i] - top)
        total += scores[i]
    inverse = np.float32(1) / total
    for i in range(len(scores)):
        scores[i] *= inverse


_SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


@njit(inline="always")
def _exp(x: np.float32) -> np.float32:
    """e**x for x <= 0, to float32 accuracy. Unlike the C library's, it vectorises."""
    power = x * np.float32(math.log2(math.e))
    power = power if power > np.float32(-80) else np.float32(-80)  # clear of slow denormals
    whole = np.floor(power + np.float32(0.5))
    result = np.float32(0)
    for coefficient in _SERIES:
        result = result * (power - whole) + coefficient
    return result * _as_float(np.int32((np.int32(whole) + 127) << 23))


@intrinsic
def _as_float(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.float32))

    return types.float32(types.int32), generate
