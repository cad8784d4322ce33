"""Matrix products over float weights, read where the checkpoint's file is mapped.

Repacking gigabytes of weights would double the wait for the first token, so the few activations
are packed instead. A vector holds four lanes of each of several rows, and meets four lanes of one
weight row, repeated. Sums are float32.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic

from .simd import FLOATS, I16, I32, LANES, Emitter, Value, Vector, address, scratch

STEP = 8  # inputs
COLUMNS = 8 if LANES == 16 else 4  # of a tile, which has as many accumulators for each band
_BANDS = 3 if LANES == 16 else 2  # as many as registers allow. A band is the rows of one vector.
_BAND_ROWS = LANES // 4


def _vectors_per_step(dtype: Any) -> int:
    return 1 if dtype == types.uint32 else 2


@intrinsic
def _pack_step(_: Any, weights: Any, source: Any, target: Any) -> Any:
    """Move one step of one row of float32 into its lanes."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        emit = Emitter(builder)
        values = emit.widen(arguments[1], types.float32, STEP)
        if weights.dtype == types.uint32:
            emit.write(arguments[2], emit.narrow(values, weights.dtype))
            return
        for half in range(2):
            lanes = emit.pick(range(4 * half, 4 * half + 4), values)
            emit.write(emit.offset(arguments[2], half, LANES * 4), lanes)

    return types.void(weights, types.int64, types.int64), generate


def _read_weights(emit: Emitter, step: Value, half: int, dtype: Any) -> Value:
    """Four lanes from the step at an address, repeated for each row of a band."""
    repeated = [lane % 4 for lane in range(LANES)]
    if dtype == types.uint32:
        return emit.pick(repeated, emit.read(step, Vector(I32, 4)))
    if dtype == types.uint16:  # a load that repeats, and one shuffle that interleaves zeros
        words = emit.pick(repeated, emit.read(step, Vector(I32, 4)))
        shorts = emit.bitcast(words, Vector(I16, 2 * LANES))
        places = [lane // 4 * 8 + 4 * half + lane % 4 for lane in range(LANES)]
        order = [index for place in places for index in (2 * LANES + place, place)]
        return emit.bitcast(emit.pick(order, shorts, shorts.type(None)), FLOATS)
    return emit.pick(repeated, emit.widen(emit.offset(step, half, dtype.bitwidth // 2), dtype, 4))


def _sum_lanes(emit: Emitter, columns: list[Value]) -> Value:
    """From four vectors, one whose every four lanes are a row's total in each of them."""
    evens = [lane // 4 * 4 + lane % 2 * 2 + lane % 4 // 2 * LANES for lane in range(LANES)]
    while len(columns) > 1:
        columns = [
            emit.fadd(emit.pick(evens, a, b), emit.pick((even + 1 for even in evens), a, b))
            for a, b in zip(columns[::2], columns[1::2], strict=True)
        ]
    return columns[0]


@intrinsic
def _tile(
    _: Any, weights: Any, bands: Any, steps: Any, x: Any, w: Any, out: Any, ahead: Any
) -> Any:
    """Each matrix is an (address, stride) pair. `ahead` walks the memory to prefetch."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        emit, dtype = Emitter(builder), weights.dtype
        x, w, out, ahead = (emit.strided(pair) for pair in arguments[3:])
        halves = _vectors_per_step(dtype)
        step_size = 32 if dtype == types.float32 else 16

        def tile(height: int) -> None:
            sums = [[emit.variable(FLOATS(None)) for _ in range(COLUMNS)] for _ in range(height)]
            with emit.repeat(arguments[2]) as step:
                for line in range(COLUMNS * step_size // 64):
                    emit.prefetch(emit.offset(ahead(step.index), line, 64))
                for half in range(halves):
                    index = emit.offset(step.index.type(half), step.index, halves)
                    inputs = [
                        emit.read(emit.offset(x(band), index, LANES * 4), FLOATS)
                        for band in range(height)
                    ]
                    for column in range(COLUMNS):
                        here = emit.offset(w(column), step.index, step_size)
                        weight = _read_weights(emit, here, half, dtype)
                        for band in range(height):
                            emit.add_products(sums[band][column], inputs[band], weight, halves == 1)
            for band in range(height):
                for column in range(0, COLUMNS, 4):
                    totals = _sum_lanes(emit, [*map(emit.load, sums[band][column : column + 4])])
                    for row in range(_BAND_ROWS):
                        target = emit.offset(out(band * _BAND_ROWS + row), column, 4)
                        emit.write(target, emit.pick(range(4 * row, 4 * row + 4), totals))

        emit.unrolled(arguments[1], _BANDS, tile)

    pair = types.UniTuple(types.int64, 2)
    return types.void(weights, types.int64, types.int64, pair, pair, pair, pair), generate


@njit(parallel=True, cache=True, nogil=True)
def multiply(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`x @ weights.T`, for float32 `x` and `simd.operand` weights of whole steps and tiles."""
    rows, depth = x.shape
    bands, steps = -(-rows // _BAND_ROWS), depth // STEP
    step_size = LANES * 4 * (1 if weights.shape[1] < depth else 2)
    band_size = steps * step_size
    packed = scratch(bands * band_size // 4)
    for row in prange(bands * _BAND_ROWS):
        source = address(x) + min(np.int64(row), rows - 1) * depth * 4  # the last row fills a band
        band, place = divmod(np.int64(row), _BAND_ROWS)
        target = address(packed) + band * band_size + place * 16
        for step in range(steps):
            _pack_step(weights, source + step * STEP * 4, target + step * step_size)

    out = np.empty((bands * _BAND_ROWS, len(weights)), np.float32)
    tiles, size = -(-bands // _BANDS), COLUMNS * weights.strides[0]
    for panel in prange(len(weights) // COLUMNS):
        start = address(weights) + np.int64(panel) * size
        for tile in range(tiles):
            first, last = bands * tile // tiles, bands * (tile + 1) // tiles
            corner = (first * _BAND_ROWS * len(weights) + np.int64(panel) * COLUMNS) * 4
            _tile(
                weights,
                last - first,
                steps,
                (address(packed) + first * band_size, band_size),
                (start, weights.strides[0]),
                (address(out) + corner, len(weights) * 4),
                # Each tile fetches its share of the next panel, so memory time hides in compute.
                (start + size + size * tile // tiles, -(-size // steps // tiles)),
            )
    return out[:rows]
