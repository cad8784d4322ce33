"""Matrix products over 16- and 32-bit float weights, accumulated in float32."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic

from .simd import F32, I16, I32, LANES, PANEL, TILE_ROWS, Emitter, Value, Vector

_FLOATS = Vector(F32, LANES)


def widen(emit: Emitter, address: Value, dtype: Any, count: int) -> Value:
    """Read `count` floats, stored as `simd.bits` presents them, as float32."""
    result = Vector(F32, count)
    if dtype == types.float32:
        return emit.read(address, result)
    if dtype == types.int16:
        return emit.fpext(emit.read(address, Vector(ir.HalfType(), count)), result)
    words = emit.zext(emit.read(address, Vector(I16, count)), Vector(I32, count))
    return emit.bitcast(emit.shl(words, words.type(16)), result)


def _read_panel_row(emit: Emitter, address: Value, dtype: Any) -> list[Value]:
    """The even and the odd columns for bfloat16, which takes one instruction each; else halves."""
    if dtype == types.uint16:
        pairs = emit.read(address, Vector(I32, LANES))
        halves = emit.shl(pairs, pairs.type(16)), emit.and_(pairs, pairs.type(-1 << 16))
        return [emit.bitcast(half, _FLOATS) for half in halves]
    row = widen(emit, address, dtype, PANEL)
    return [emit.pick(range(start, start + LANES), row) for start in (0, LANES)]


@intrinsic
def add_tile(
    _: Any, stored: Any, rows: Any, depth: Any, x: Any, w: Any, out: Any, ahead: Any
) -> Any:
    """`out[rows, PANEL] += x[rows, depth] @ w[depth, PANEL]`, with `w` of the type of `stored`.

    Each matrix is an (address, bytes between rows) pair. `ahead` walks the memory to prefetch.
    """

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        emit = Emitter(builder)
        rows, depth = arguments[1:3]
        x, w, out, ahead = (
            [emit.extract_value(pair, part) for part in (0, 1)] for pair in arguments[3:]
        )
        interleaved = stored.dtype == types.uint16
        order = [c // 2 + c % 2 * LANES if interleaved else c for c in range(PANEL)]

        def row_of(matrix: list[Value], index: Value | int) -> Value:
            return emit.offset(matrix[0], index, matrix[1])

        def tile(height: int) -> None:
            sums = [[emit.variable(_FLOATS(None)) for _ in range(2)] for _ in range(height)]
            with emit.repeat(depth) as k:
                emit.prefetch(row_of(ahead, k.index))
                weights = _read_panel_row(emit, row_of(w, k.index), stored.dtype)
                for row in range(height):
                    factor = emit.splat(emit.read(emit.offset(row_of(x, row), k.index, 4), F32))
                    for total, weight in zip(sums[row], weights, strict=True):
                        emit.store(emit.math("fmuladd", factor, weight, emit.load(total)), total)
            for row in range(height):
                result = emit.pick(order, *map(emit.load, sums[row]))
                before = emit.read(row_of(out, row), result.type)
                emit.write(row_of(out, row), emit.fadd(before, result))

        emit.for_row_count(rows, tile)

    pair = types.UniTuple(types.int64, 2)
    return types.void(stored, types.int64, types.int64, pair, pair, pair, pair), generate


@njit(inline="always")
def address(array: np.ndarray) -> np.int64:
    return np.int64(array.ctypes.data)


@njit(parallel=True, cache=True, nogil=True)
def add_product(x: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    """`out += x @ weights`, for weights packed as `[panels, depth, PANEL]`."""
    rows, depth = x.shape
    tiles = -(-rows // TILE_ROWS)
    size, row_size = depth * PANEL * panels.itemsize, PANEL * panels.itemsize
    x_size, out_size = depth * 4, out.shape[1] * 4
    for panel in prange(len(panels)):
        start = address(panels) + np.int64(panel) * size
        for tile in range(tiles):
            first, last = rows * tile // tiles, rows * (tile + 1) // tiles
            add_tile(
                panels,
                last - first,
                depth,
                (address(x) + first * x_size, x_size),
                (start, row_size),
                (address(out) + first * out_size + np.int64(panel) * PANEL * 4, out_size),
                # Each tile fetches its share of the next panel, so memory time hides in compute.
                (start + size + size * tile // tiles, -(-row_size // tiles)),
            )


@njit(parallel=True, cache=True, nogil=True)
def pack(weights: np.ndarray, panels: np.ndarray) -> None:
    """Lay `[outputs, inputs]` out as `[panels, inputs, PANEL]`."""
    for panel in prange(len(panels)):
        for k in range(weights.shape[1]):
            for column in range(PANEL):
                panels[panel, k, column] = weights[panel * PANEL + column, k]
