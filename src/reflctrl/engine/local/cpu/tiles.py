"""Products of a few float32 rows with a block of the cache.

A block is `[panels, depth, PANEL, pair]`, in the order that it is read. A lane takes one float
at a time, or a pair of neighbours in depth: bfloat16 where the processor multiplies such pairs,
and always int8, which meets the rows as int16.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from . import simd
from .simd import F32, FLOATS, I8, I16, I32, LANES, PANEL, TILE_ROWS, Emitter, Value, Vector

_WORDS = Vector(I32, LANES)


def pair_size(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.int8 or simd.is_paired(dtype) else 1


def _is_bf16_pairs(dtype: Any) -> bool:
    return simd.BF16_DOT and dtype == types.uint16


@intrinsic
def to_operand(_: Any, blocks: Any, source: Any, count: Any, target: Any) -> Any:
    """Copy floats into the type that meets `blocks`. Gives the factor that restores them."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> Value:
        emit, (source, count, target) = Emitter(builder), arguments[1:]
        if blocks.dtype != types.int8:
            kind = types.uint16 if _is_bf16_pairs(blocks.dtype) else types.float32
            with emit.vectors(source, count) as (index, values):
                emit.write(
                    emit.offset(target, index, kind.bitwidth // 8), emit.narrow(values, kind)
                )
            return F32(1)
        largest = emit.variable(FLOATS(1e-25))
        with emit.vectors(source, count) as (_, values):
            emit.store(emit.larger(emit.math("fabs", values), emit.load(largest)), largest)
        top = emit.scalar(emit.load(largest), emit.larger)
        stretch = emit.splat(emit.fdiv(F32(32767), top))
        with emit.vectors(source, count) as (index, values):
            whole = emit.fptosi(emit.math("rint", emit.fmul(values, stretch)), _WORDS)
            emit.write(emit.offset(target, index, 2), emit.trunc(whole, Vector(I16, LANES)))
        return emit.fmul(top, F32(1 / 32767))

    return types.float32(blocks, types.int64, types.int64, types.int64), generate


def _read_panel_row(emit: Emitter, row: Value, dtype: Any) -> list[Value]:
    """Its two halves. Lone bfloat16 gives the even and the odd columns, which is cheaper."""
    if dtype == types.int8:
        halves = (emit.read(emit.offset(row, h, 2 * LANES), Vector(I8, 2 * LANES)) for h in (0, 1))
        return [emit.sext(half, Vector(I16, 2 * LANES)) for half in halves]
    if _is_bf16_pairs(dtype):
        return [emit.read(emit.offset(row, half, 4 * LANES), _WORDS) for half in (0, 1)]
    if dtype == types.uint16:
        pairs = emit.read(row, _WORDS)
        columns = emit.shl(pairs, _WORDS(16)), emit.and_(pairs, _WORDS(-1 << 16))
        return [emit.bitcast(each, FLOATS) for each in columns]
    size = LANES * dtype.bitwidth // 8
    return [emit.widen(emit.offset(row, half, size), dtype, LANES) for half in (0, 1)]


def _add_short_pairs(emit: Emitter, total: Value, a: Value, b: Value) -> None:
    """A depth of up to 512 cannot overflow, since 512 * 127 * 32767 < 2**31."""
    a = emit.bitcast(a, b.type)
    if simd.INT8_DOT:
        words = (emit.bitcast(side, _WORDS) for side in (a, b))
        result = emit.llvm("x86.avx512.vpdpwssd.512", _WORDS, emit.load(total), *words)
    else:
        products = emit.mul(*(emit.sext(side, Vector(I32, 2 * LANES)) for side in (a, b)))
        result = emit.add(emit.load(total), emit.reduce(products, emit.add, [1]))
    emit.store(result, total)


@intrinsic
def add_tile(
    _: Any, blocks: Any, rows: Any, depth: Any, x: Any, factors: Any, w: Any, out: Any, ahead: Any
) -> Any:
    """`out[rows, PANEL] += factors[rows] * x[rows, depth] @ w`, for one panel of `blocks`.

    `x`, from `to_operand`, and `out` are (address, stride) pairs. The rest are addresses, of which
    `ahead` is a panel to prefetch.
    """

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        emit, dtype = Emitter(builder), blocks.dtype
        rows, depth, x, factors, w, out, ahead = arguments[1:]
        x, out, whole = emit.strided(x), emit.strided(out), dtype == types.int8
        paired = whole or _is_bf16_pairs(dtype)
        row_size = PANEL * (1 + paired) * dtype.bitwidth // 8
        alternate = dtype == types.uint16 and not paired
        order = [c // 2 + c % 2 * LANES if alternate else c for c in range(PANEL)]

        def tile(height: int) -> None:
            zero = (_WORDS if whole else FLOATS)(None)
            sums = [[emit.variable(zero) for _ in range(2)] for _ in range(height)]
            with emit.repeat(depth) as k:
                for line in range(0, row_size, 64):
                    emit.prefetch(emit.offset(emit.offset(ahead, k.index, row_size), line))
                weights = _read_panel_row(emit, emit.offset(w, k.index, row_size), dtype)
                for row in range(height):
                    lane = emit.splat(emit.read(emit.offset(x(row), k.index, 4), F32))
                    for total, weight in zip(sums[row], weights, strict=True):
                        if whole:
                            _add_short_pairs(emit, total, lane, weight)
                        else:
                            emit.add_products(total, lane, weight, paired)
            for row in range(height):
                halves = [emit.load(total) for total in sums[row]]
                if whole:
                    factor = emit.splat(emit.read(emit.offset(factors, row, 4), F32))
                    halves = [emit.fmul(emit.sitofp(half, FLOATS), factor) for half in halves]
                result = emit.pick(order, *halves)
                emit.write(out(row), emit.fadd(emit.read(out(row), result.type), result))

        emit.unrolled(rows, TILE_ROWS, tile)

    pair, one = types.UniTuple(types.int64, 2), types.int64
    return types.void(blocks, one, one, pair, one, one, pair, one), generate


@intrinsic
def multiply_by(_: Any, target: Any, factors: Any, count: Any) -> Any:
    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        emit, (target, factors, count) = Emitter(builder), arguments
        with emit.vectors(target, count) as (index, values):
            scaled = emit.fmul(values, emit.read(emit.offset(factors, index, 4), FLOATS))
            emit.write(emit.offset(target, index, 4), scaled)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(_: Any, line: Any) -> Any:
    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        Emitter(builder).prefetch(arguments[0])

    return types.void(types.int64), generate
