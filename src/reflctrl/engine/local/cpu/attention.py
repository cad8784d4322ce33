"""Grouped-query attention that reads the block cache where it lies.

The query heads that share a key head form the rows of one tile, so keys and values are read once
a group and never copied.
"""

import math

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from ..attention import CacheTypes, Scoring
from ..batch import Batch
from ..blocks import BLOCK
from . import simd, tiles
from .pages import allocate
from .simd import PANEL, TILE_ROWS, address, bits
from .softmax import exponentiate

_KEYS, _VALUES = 0, 1


class KernelCache:
    """Keys and values are each the right-hand side of a product as they lie (see `tiles`).

    In int8, each head of each token has a scale.
    """

    def __init__(self, like: Tensor, types: CacheTypes, capacity: int) -> None:
        _, heads, size = like.shape

        def blocks(depth: int, columns: int, dtype: torch.dtype) -> np.ndarray:
            pair = tiles.pair_size(dtype)
            shape = capacity, heads, columns // PANEL, depth // pair, PANEL, pair
            return bits(allocate(*shape, dtype=dtype, gradual=True))

        self._types, self._threads = types, simd.use_torch_threads()
        self._stored = blocks(size, BLOCK, types[0]), blocks(BLOCK, size + -size % BLOCK, types[1])
        self._scales = bits(allocate(capacity, heads, 2, BLOCK, dtype=torch.float32, gradual=True))

    def reserve(self, blocks: int) -> None:
        """The system commits each page when it is first written, so there is nothing to grow."""

    def store(self, keys: Tensor, values: Tensor, batch: Batch) -> None:
        for kind, (new, dtype) in enumerate(zip((keys, values), self._types, strict=True)):
            rows = bits(new.to(torch.float32 if dtype == torch.int8 else dtype).contiguous())
            _store(rows, self._stored[kind], self._scales, kind, *_places(batch))

    def attend(self, queries: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
        sinks = scoring.sinks
        out = _attend(
            queries.float().contiguous().numpy(),
            *self._stored,
            self._scales,
            *_places(batch),
            float(scoring.scale),
            scoring.window or 1 << 62,
            float(scoring.softcap or 0),
            np.empty(0, np.float32) if sinks is None else sinks.detach().float().numpy(),
            self._threads,
        )
        return torch.from_numpy(out[..., : queries.shape[2]]).to(queries.dtype)


def _places(batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return batch.tables.numpy(), batch.owners.numpy(), batch.positions.numpy()


@njit(parallel=True, cache=True, nogil=True)
def _store(
    new: np.ndarray,
    blocks: np.ndarray,
    scales: np.ndarray,
    kind: int,
    tables: np.ndarray,
    owners: np.ndarray,
    positions: np.ndarray,
) -> None:
    rows, heads, size = new.shape
    last = blocks.shape[5] - 1  # of a pair: 1 or 0, which serves as a shift and as a mask
    for head in prange(heads):
        for row in range(rows):
            block, slot = tables[owners[row], positions[row] // BLOCK], positions[row] % BLOCK
            source, target = new[row, head], blocks[block, head]
            stretch = np.float32(1)
            if blocks.itemsize == 1:
                top = np.float32(1e-30)
                for i in range(size):
                    top = np.maximum(top, np.float32(abs(source[i])))  # keeps a NaN
                stretch, scales[block, head, kind, slot] = np.float32(127) / top, top / 127
            for i in range(size):
                value = np.rint(source[i] * stretch) if blocks.itemsize == 1 else source[i]
                if kind == _KEYS:
                    target[slot // PANEL, i >> last, slot % PANEL, i & last] = value
                else:
                    # A pair's second half is weighted by zero until its turn, so it must be finite.
                    target[i // PANEL, slot >> last, i % PANEL, last] = 0
                    target[i // PANEL, slot >> last, i % PANEL, slot & last] = value


@njit(inline="always")
def _at(blocks: np.ndarray, table: np.ndarray, index: int, head: int) -> np.int64:
    block = table[min(index, len(table) - 1)]
    return address(blocks) + block * blocks.strides[0] + head * blocks.strides[1]


@njit(parallel=True, cache=True, nogil=True)
def _attend(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    scales: np.ndarray,
    tables: np.ndarray,
    owners: np.ndarray,
    positions: np.ndarray,
    scale: float,
    window: int,
    softcap: float,
    sinks: np.ndarray,
    threads: int,
) -> np.ndarray:
    tokens, heads, _ = queries.shape
    key_heads, width = values.shape[1], values.shape[2] * PANEL
    group = heads // key_heads
    out = simd.scratch(tokens * heads * width).reshape(tokens, heads, width)
    for thread in prange(threads):
        all_scores = simd.scratch(TILE_ROWS * tables.shape[1] * BLOCK)
        operands = simd.scratch(TILE_ROWS * width).reshape(TILE_ROWS, width)
        factors, totals = np.empty(TILE_ROWS, np.float32), np.empty(TILE_ROWS, np.float32)
        # Jobs are dealt out in turn, because their lengths differ.
        for job in range(np.int64(thread), tokens * key_heads, threads):
            key_head, token = divmod(job, tokens)
            end = positions[token] + 1
            start = max(0, end - window)
            table = tables[owners[token], start // BLOCK : (end - 1) // BLOCK + 1]
            start, end, length = start % BLOCK, end - start // BLOCK * BLOCK, len(table) * BLOCK
            for head in range(key_head * group, (key_head + 1) * group, TILE_ROWS):
                rows = min(TILE_ROWS, (key_head + 1) * group - head)
                scores = all_scores[: rows * length].reshape(rows, length)
                own, result = queries[token, head : head + rows], out[token, head : head + rows]
                work = operands, factors
                _score(own, keys, scales, table, key_head, work, scores)
                for row in range(rows):
                    if softcap:
                        for i in range(start, end):
                            capped = softcap * math.tanh(scores[row, i] * scale / softcap)
                            scores[row, i] = capped / scale
                    scores[row, :start].fill(-np.inf)
                    scores[row, end:].fill(-np.inf)
                    top, totals[row] = exponentiate(address(scores[row]), length, scale)
                    if len(sinks):
                        totals[row] += math.exp(sinks[head + row] - scale * top)
                _mix(scores, end, values, scales, table, key_head, work, result)
                for row in range(rows):
                    for i in range(width):
                        result[row, i] *= np.float32(1) / totals[row]
    return out


@njit
def _score(
    queries: np.ndarray,
    keys: np.ndarray,
    scales: np.ndarray,
    table: np.ndarray,
    head: int,
    work: tuple[np.ndarray, np.ndarray],
    scores: np.ndarray,
) -> None:
    """`scores = queries @ keys`, over the blocks of `table`."""
    (rows, size), (operands, factors) = queries.shape, work
    operands.fill(0)
    scores.fill(0)
    for row in range(rows):
        for i in range(size):
            operands[row, i] = queries[row, i]
        place = address(operands[row])
        factors[row] = tiles.to_operand(keys, place, operands.shape[1], place)
    x, stride = (address(operands), operands.strides[0]), scores.strides[0]
    for index in range(len(table)):
        here, ahead = _at(keys, table, index, head), _at(keys, table, index + 1, head)
        target = address(scores) + index * BLOCK * 4
        if keys.itemsize == 1:
            for line in range(0, scales.strides[1], 64):
                tiles.prefetch(_at(scales, table, index + 1, head) + line)
        for panel in range(BLOCK // PANEL):
            offset, out = panel * keys.strides[2], (target + panel * PANEL * 4, stride)
            tiles.add_tile(
                keys, rows, keys.shape[3], x, address(factors), here + offset, out, ahead + offset
            )
        if keys.itemsize == 1:
            for row in range(rows):
                tiles.multiply_by(target + row * stride, _at(scales, table, index, head), BLOCK)


@njit
def _mix(
    weights: np.ndarray,
    end: int,
    values: np.ndarray,
    scales: np.ndarray,
    table: np.ndarray,
    head: int,
    work: tuple[np.ndarray, np.ndarray],
    result: np.ndarray,
) -> None:
    """`result = weights[:, :end] @ values`, over the blocks of `table`."""
    rows, (operands, factors), pair = len(weights), work, values.shape[5]
    result.fill(0)
    x = address(operands), operands.strides[0]
    for index in range(len(table)):
        here, ahead = _at(values, table, index, head), _at(values, table, index + 1, head)
        for row in range(rows):
            source = address(weights) + row * weights.strides[0] + index * BLOCK * 4
            if values.itemsize == 1:
                own = _at(scales, table, index, head) + _VALUES * scales.strides[2]
                tiles.multiply_by(source, own, BLOCK)
            factors[row] = tiles.to_operand(values, source, BLOCK, x[0] + row * x[1])
        depth = -(-min(BLOCK, end - index * BLOCK) // pair)
        for panel in range(values.shape[2]):
            offset = panel * values.strides[2]
            out = address(result) + panel * PANEL * 4, result.strides[0]
            tiles.add_tile(
                values, rows, depth, x, address(factors), here + offset, out, ahead + offset
            )
