"""The exponentials of a softmax, in whole vectors. The C library's `exp` does not vectorise."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from .simd import FLOATS, I32, LANES, Emitter, Value, Vector, address

_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(6, -1, -1)]


def exp2(emit: Emitter, power: Value) -> Value:
    """2**power to float32 accuracy, for powers up to 0. Zero where denormals would be slow."""
    whole = emit.math("rint", power)
    fraction, result = emit.fsub(power, whole), FLOATS(_SERIES[0])
    for coefficient in _SERIES[1:]:
        result = emit.math("fmuladd", result, fraction, FLOATS(coefficient))
    words = Vector(I32, LANES)
    exponent = emit.shl(emit.add(emit.fptosi(whole, words), words(127)), words(23))
    result = emit.fmul(result, emit.bitcast(exponent, FLOATS))
    return emit.select(emit.fcmp_ordered("<", power, FLOATS(-80.0)), FLOATS(None), result)


@intrinsic
def _largest(_: Any, start: Any, vectors: Any) -> Any:
    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> Value:
        emit = Emitter(builder)
        top = emit.variable(FLOATS(-math.inf))
        with emit.repeat(arguments[1]) as vector:
            values = emit.read(emit.offset(arguments[0], vector.index, LANES * 4), FLOATS)
            emit.store(emit.larger(values, emit.load(top)), top)
        return emit.extract_element(emit.reduce(emit.load(top), emit.larger), I32(0))

    return types.float32(types.int64, types.int64), generate


@intrinsic
def _exponentiate(_: Any, like: Any, start: Any, vectors: Any, factor: Any, top: Any) -> Any:
    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> Value:
        emit, dtype = Emitter(builder), like.dtype if like.dtype == types.uint32 else types.float32
        start, (factor, top) = arguments[1], map(emit.splat, arguments[3:])
        total = emit.variable(FLOATS(None))
        with emit.repeat(arguments[2]) as vector:
            values = emit.read(emit.offset(start, vector.index, LANES * 4), FLOATS)
            values = exp2(emit, emit.fmul(emit.fsub(values, top), factor))
            emit.store(emit.fadd(emit.load(total), values), total)
            size = LANES * (2 if dtype == types.uint32 else 4)
            emit.write(emit.offset(start, vector.index, size), emit.narrow(values, dtype))
        return emit.extract_element(emit.reduce(emit.load(total), emit.fadd), I32(0))

    return types.float32(like, types.int64, types.int64, types.float32, types.float32), generate


@njit(inline="always")
def exponentiate(scores: np.ndarray, scale: float, like: np.ndarray) -> tuple[float, float]:
    """Replace scores by `exp(scale * (score - top))`, and return the top and their sum.

    They become pairs of bfloat16, from the same address, if `like` holds pairs.
    """
    vectors = len(scores) // LANES
    top = _largest(address(scores), vectors)
    factor = np.float32(scale * math.log2(math.e))
    return top, _exponentiate(like, address(scores), vectors, factor, top)
