"""Grouped-query attention that reads the block cache where it lies.

The query heads that share a key head form the rows of one tile, so keys and values are read once
a group and never copied.
"""

import math
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic
from torch import Tensor

from ..attention import Scoring
from ..batch import Batch
from ..blocks import BLOCK
from . import simd
from .simd import F32, FLOATS, LANES, PANEL, TILE_ROWS, Emitter, Value, address, bits, operand
from .softmax import exponentiate


class KernelCache:
    """Keys and values are each the right-hand side of a matrix product as they lie.

    Where the processor multiplies pairs, neighbours along the summed axis lie together.
    """

    def __init__(self, like: Tensor, dtype: torch.dtype, capacity: int) -> None:
        _, heads, size = like.shape
        self._dtype, pair = dtype, 1 + simd.is_paired(dtype)
        width = size + -size % BLOCK  # whole tiles
        keys = simd.allocate(capacity, heads, size // pair, BLOCK, pair, dtype=dtype)
        values = simd.allocate(capacity, heads, BLOCK // pair, width, pair, dtype=dtype)
        self._stored = bits(keys), bits(values)
        self._operands = operand(keys)[..., 0], operand(values)[..., 0]
        self._threads = simd.use_torch_threads()

    def reserve(self, blocks: int) -> None:
        """The system commits each page when it is first written, so there is nothing to grow."""

    def store(self, keys: Tensor, values: Tensor, batch: Batch) -> None:
        _store(bits(self._cast(keys)), bits(self._cast(values)), *self._stored, *_places(batch))

    def attend(self, queries: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
        paired = simd.is_paired(self._dtype)
        sinks = scoring.sinks
        out = _attend(
            operand(self._cast(queries) if paired else queries.float().contiguous()),
            *self._operands,
            *_places(batch),
            float(scoring.scale),
            scoring.window or 1 << 62,
            float(scoring.softcap or 0),
            np.empty(0, np.float32) if sinks is None else sinks.detach().float().numpy(),
            self._threads,
        )
        return torch.from_numpy(out[..., : queries.shape[2]]).to(queries.dtype)

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype, memory_format=torch.contiguous_format).contiguous()


def _places(batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return batch.tables.numpy(), batch.owners.numpy(), batch.positions.numpy()


@njit(parallel=True, cache=True, nogil=True)
def _store(
    new_keys: np.ndarray,
    new_values: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    tables: np.ndarray,
    owners: np.ndarray,
    positions: np.ndarray,
) -> None:
    rows, heads, size = new_keys.shape
    last = keys.shape[4] - 1  # of a pair: 1 or 0, which serves as a shift and as a mask
    for head in prange(heads):
        for row in range(rows):
            block, slot = tables[owners[row], positions[row] // BLOCK], positions[row] % BLOCK
            for i in range(size):
                keys[block, head, i >> last, slot, i & last] = new_keys[row, head, i]
                # A pair's second half is weighted by zero until its turn, so it must be finite.
                values[block, head, slot >> last, i, last] = 0
                values[block, head, slot >> last, i, slot & last] = new_values[row, head, i]


def _read_panel_row(emit: Emitter, row: Value, dtype: Any) -> list[Value]:
    """The even and the odd columns for bfloat16, which takes one instruction each; else halves."""
    if dtype == types.uint16:
        pairs = emit.read(row, simd.Vector(simd.I32, LANES))
        halves = emit.shl(pairs, pairs.type(16)), emit.and_(pairs, pairs.type(-1 << 16))
        return [emit.bitcast(half, FLOATS) for half in halves]
    kind = types.float32 if dtype == types.uint32 else dtype  # pairs pass as they are
    size = LANES * dtype.bitwidth // 8
    return [emit.widen(emit.offset(row, half, size), kind, LANES) for half in range(2)]


@intrinsic
def _add_tile(
    _: Any, stored: Any, rows: Any, depth: Any, x: Any, w: Any, out: Any, ahead: Any
) -> Any:
    """`out[rows, PANEL] += x[rows, depth] @ w[depth, PANEL]`, with `w` of the type of `stored`.

    Each matrix is an (address, stride) pair. `ahead` walks the memory to prefetch.
    """

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        emit, dtype = Emitter(builder), stored.dtype
        x, w, out, ahead = (emit.strided(pair) for pair in arguments[3:])
        order = [c // 2 + c % 2 * LANES if dtype == types.uint16 else c for c in range(PANEL)]

        def tile(height: int) -> None:
            sums = [[emit.variable(FLOATS(None)) for _ in range(2)] for _ in range(height)]
            with emit.repeat(arguments[2]) as k:
                for line in range(0, PANEL * dtype.bitwidth // 8, 64):
                    emit.prefetch(emit.offset(ahead(k.index), line))
                weights = _read_panel_row(emit, w(k.index), dtype)
                for row in range(height):
                    factor = emit.splat(emit.read(emit.offset(x(row), k.index, 4), F32))
                    for total, weight in zip(sums[row], weights, strict=True):
                        emit.add_products(total, factor, weight, paired=dtype == types.uint32)
            for row in range(height):
                result = emit.pick(order, *map(emit.load, sums[row]))
                emit.write(out(row), emit.fadd(emit.read(out(row), result.type), result))

        emit.unrolled(arguments[1], TILE_ROWS, tile)

    pair = types.UniTuple(types.int64, 2)
    return types.void(stored, types.int64, types.int64, pair, pair, pair, pair), generate


@njit(inline="always")
def _add_block(
    x: tuple[int, int], rows: int, depth: int, block: np.ndarray, out: tuple[int, int], ahead: int
) -> None:
    """`out += x @ block[:depth]`, while the block at address `ahead` is fetched."""
    for column in range(0, block.shape[1], PANEL):
        offset = column * block.itemsize
        w, target = (address(block) + offset, block.strides[0]), (out[0] + column * 4, out[1])
        fetch = (ahead + offset * len(block), PANEL * block.itemsize)
        _add_tile(block, rows, depth, x, w, target, fetch)


@njit(parallel=True, cache=True, nogil=True)
def _attend(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    tables: np.ndarray,
    owners: np.ndarray,
    positions: np.ndarray,
    scale: float,
    window: int,
    softcap: float,
    sinks: np.ndarray,
    threads: int,
) -> np.ndarray:
    tokens, heads, depth = queries.shape
    _, key_heads, words, width = values.shape
    group, pair = heads // key_heads, BLOCK // words
    out = simd.scratch(tokens * heads * width).reshape(tokens, heads, width)
    for thread in prange(threads):
        all_scores = simd.scratch(TILE_ROWS * tables.shape[1] * BLOCK)
        totals = np.empty(TILE_ROWS, np.float32)
        # Jobs are dealt out in turn, because their lengths differ.
        for job in range(np.int64(thread), tokens * key_heads, threads):
            key_head, token = divmod(job, tokens)
            end = positions[token] + 1
            start = max(0, end - window)
            blocks = tables[owners[token], start // BLOCK : (end - 1) // BLOCK + 1]
            start, end, length = start % BLOCK, end - start // BLOCK * BLOCK, len(blocks) * BLOCK
            for head in range(key_head * group, (key_head + 1) * group, TILE_ROWS):
                rows = min(TILE_ROWS, (key_head + 1) * group - head)
                scores = all_scores[: rows * length].reshape(rows, length)
                result = out[token, head : head + rows]
                scores.fill(0)
                result.fill(0)

                x = address(queries[token, head]), depth * 4
                for index, block in enumerate(blocks):
                    if index + 1 < len(blocks):
                        ahead = address(keys[blocks[index + 1], key_head])
                    else:
                        ahead = address(values[blocks[0], key_head])
                    target = address(scores) + index * BLOCK * 4, length * 4
                    _add_block(x, rows, depth, keys[block, key_head], target, ahead)

                for row in range(rows):
                    if softcap:
                        for i in range(start, end):
                            capped = softcap * math.tanh(scores[row, i] * scale / softcap)
                            scores[row, i] = capped / scale
                    scores[row, :start].fill(-np.inf)
                    scores[row, end:].fill(-np.inf)
                    top, totals[row] = exponentiate(scores[row], scale, values)
                    if len(sinks):
                        totals[row] += math.exp(sinks[head + row] - scale * top)

                for index, block in enumerate(blocks):
                    ahead = address(values[blocks[min(index + 1, len(blocks) - 1)], key_head])
                    weights = address(scores) + index * words * 4, length * 4
                    used = min(words, -((index * BLOCK - end) // pair))
                    target = address(result), width * 4
                    _add_block(weights, rows, used, values[block, key_head], target, ahead)
                for row in range(rows):
                    for i in range(width):
                        result[row, i] *= np.float32(1) / totals[row]
    return out
