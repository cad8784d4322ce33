"""The exponentials of a softmax, in whole vectors. The C library's `exp` does not vectorise."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .simd import F32, FLOATS, I32, LANES, Emitter, Value, Vector

_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(6, -1, -1)]


def exp(emit: Emitter, x: Value) -> Value:
    """To float32 accuracy, for arguments up to 0. Zero where denormals would be slow."""
    power = emit.fmul(x, FLOATS(math.log2(math.e)))
    whole = emit.math("rint", power)
    fraction, result = emit.fsub(power, whole), FLOATS(_SERIES[0])
    for coefficient in _SERIES[1:]:
        result = emit.math("fmuladd", result, fraction, FLOATS(coefficient))
    words = Vector(I32, LANES)
    exponent = emit.shl(emit.add(emit.fptosi(whole, words), words(127)), words(23))
    result = emit.fmul(result, emit.bitcast(exponent, FLOATS))
    return emit.select(emit.fcmp_ordered("<", power, FLOATS(-60.0)), FLOATS(None), result)


@intrinsic
def exponentiate(_: Any, scores: Any, count: Any, scale: Any) -> Any:
    """Replace the scores at an address by `exp(scale * (score - top))`. Gives top and their sum."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> Value:
        emit, (scores, count, scale) = Emitter(builder), arguments
        largest, total = emit.variable(FLOATS(-math.inf)), emit.variable(FLOATS(None))
        with emit.vectors(scores, count) as (_, values):
            emit.store(emit.larger(values, emit.load(largest)), largest)
        top = emit.scalar(emit.load(largest), emit.larger)
        with emit.vectors(scores, count) as (index, values):
            values = exp(emit, emit.fmul(emit.fsub(values, emit.splat(top)), emit.splat(scale)))
            emit.store(emit.fadd(emit.load(total), values), total)
            emit.write(emit.offset(scores, index, 4), values)
        result = emit.insert_value(ir.ArrayType(F32, 2)(None), top, 0)
        return emit.insert_value(result, emit.scalar(emit.load(total), emit.fadd), 1)

    return types.UniTuple(types.float32, 2)(types.int64, types.int64, types.float32), generate
