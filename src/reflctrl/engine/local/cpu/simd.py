"""The vocabulary that the kernels' inner loops are written in.

A matrix product is fast only while its accumulators stay in vector registers, which Numba's
auto-vectoriser does not arrange. The inner loops are therefore Numba intrinsics that spell out
vector operations. LLVM lowers them to whatever instructions the processor has.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import config, njit, set_num_threads, types
from numba.core import cgutils, codegen

# Numba keys its disk cache by these, so a kernel is never reused on another kind of processor.
FEATURES = set((config.CPU_FEATURES or codegen.get_host_cpu_features()).split(","))
LANES = 16 if "+avx512bw" in FEATURES else 8  # 32-bit values in a register
BF16_DOT = LANES == 16 and "+avx512bf16" in FEATURES
INT8_DOT = LANES == 16 and "+avx512vnni" in FEATURES
SPARE_ADDERS = INT8_DOT and "+sse4a" in FEATURES  # AMD, where half the pipes cannot multiply so
PANEL = 2 * LANES  # columns of a tile
TILE_ROWS = 8 if INT8_DOT else 6  # 6 x 2 accumulators and their operands fill AVX2's registers

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
Vector = ir.VectorType
Value = Any  # an LLVM value
FLOATS = Vector(F32, LANES)


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat16, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _BFloat()


class Emitter:
    """An LLVM builder that addresses memory by plain integers."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def __getattr__(self, instruction: str) -> Callable[..., Value]:
        return getattr(self.builder, instruction)

    def offset(self, address: Value, index: Value | int, stride: Value | int = 1) -> Value:
        index, stride = (I64(n) if isinstance(n, int) else n for n in (index, stride))
        return self.add(address, self.mul(index, stride))

    def strided(self, pair: Value) -> Callable[[Value | int], Value]:
        """The addresses of the rows that an (address, stride) pair describes."""
        start, stride = (self.extract_value(pair, part) for part in (0, 1))
        return lambda row: self.offset(start, row, stride)

    def read(self, address: Value, kind: ir.Type) -> Value:
        return self.load(self.inttoptr(address, kind.as_pointer()), align=1)

    def write(self, address: Value, value: Value) -> None:
        self.store(value, self.inttoptr(address, value.type.as_pointer()), align=1)

    def variable(self, initial: Value) -> Value:
        return cgutils.alloca_once_value(self.builder, initial)

    def repeat(self, count: Value | int) -> Any:
        return cgutils.for_range(self.builder, I64(count) if isinstance(count, int) else count)

    @contextmanager
    def vectors(self, start: Value, count: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over `count` float32, a whole number of vectors: each one's index and values."""
        with self.repeat(self.sdiv(count, I64(LANES))) as vector:
            index = self.mul(vector.index, I64(LANES))
            yield index, self.read(self.offset(start, index, 4), FLOATS)

    def pick(self, indices: Iterable[int], first: Value, second: Value = None) -> Value:
        """The given elements of two vectors laid end to end."""
        indices = list(indices)
        second = first if second is None else second
        return self.shuffle_vector(first, second, Vector(I32, len(indices))(indices))

    def splat(self, scalar: Value) -> Value:
        single = self.insert_element(Vector(scalar.type, 1)(None), scalar, I32(0))
        return self.pick([0] * LANES, single)

    def llvm(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.call(function, arguments)

    def math(self, name: str, *vectors: Value) -> Value:
        kind = vectors[0].type
        return self.llvm(f"{name}.v{kind.count}f32", kind, *vectors)

    def larger(self, a: Value, b: Value) -> Value:
        """`b` if either is not a number."""
        return self.select(self.fcmp_ordered(">", a, b), a, b)

    def reduce(
        self, vector: Value, combine: Callable[..., Value], strides: Iterable[int] | None = None
    ) -> Value:
        """Combine the elements whose indices differ only in the bits `strides`, by default all."""
        every = (1 << bit for bit in range(vector.type.count.bit_length() - 1))
        for stride in sorted(strides or every, reverse=True):
            low = [i for i in range(vector.type.count) if not i & stride]
            high = [i | stride for i in low]
            vector = combine(self.pick(low, vector), self.pick(high, vector))
        return vector

    def scalar(self, vector: Value, combine: Callable[..., Value]) -> Value:
        return self.extract_element(self.reduce(vector, combine), I32(0))

    def widen(self, address: Value, dtype: Any, count: int) -> Value:
        """Read `count` floats, stored as `bits` presents them, as float32."""
        result = Vector(F32, count)
        if dtype == types.float32:
            return self.read(address, result)
        if dtype == types.int16:
            return self.fpext(self.read(address, Vector(ir.HalfType(), count)), result)
        words = self.zext(self.read(address, Vector(I16, count)), Vector(I32, count))
        return self.bitcast(self.shl(words, words.type(16)), result)

    def narrow(self, floats: Value, dtype: Any) -> Value:
        """The reverse of `widen`. A word takes two bfloat16."""
        count = floats.type.count
        if dtype == types.float32:
            return floats
        if dtype == types.int16:
            return self.fptrunc(floats, Vector(ir.HalfType(), count))
        words = self.bitcast(floats, Vector(I32, count))
        odd = self.and_(self.lshr(words, words.type(16)), words.type(1))  # ties go to even
        rounded = self.add(words, self.add(odd, words.type(0x7FFF)))
        return self.trunc(self.lshr(rounded, words.type(16)), Vector(I16, count))

    def add_products(self, total: Value, a: Value, b: Value, paired: bool) -> None:
        """`total += a * b`, for lanes that hold a float32 or else a pair of bfloat16."""
        if paired:
            a, b = (self.bitcast(side, Vector(_BF16, 2 * LANES)) for side in (a, b))
            result = self.llvm("x86.avx512bf16.dpbf16ps.512", FLOATS, self.load(total), a, b)
        else:
            result = self.math("fmuladd", a, b, self.load(total))
        self.store(result, total)

    def prefetch(self, address: Value) -> None:
        """Start moving a line to the L2 cache. Any address is allowed."""
        pointer = self.inttoptr(address, I8.as_pointer())
        self.llvm("prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    def unrolled(self, height: Value, most: int, emit: Callable[[int], None]) -> None:
        """Emit one body for each height that a tile can have."""
        for count in range(1, most + 1):
            with self.if_then(self.icmp_signed("==", height, I64(count))):
                emit(count)


# NumPy has no bfloat16 and Numba no float16, so kernels see their bits under these types.
_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}


def bits(tensor: torch.Tensor) -> np.ndarray:
    """A tensor as a kernel takes it, without a copy."""
    return tensor.view(_CARRIERS.get(tensor.dtype, tensor.dtype)).numpy()


def operand(tensor: torch.Tensor) -> np.ndarray:
    """As `bits`, but bfloat16 comes in uint32 pairs if the processor multiplies it so."""
    return bits(tensor).view(np.uint32) if is_paired(tensor.dtype) else bits(tensor)


def is_paired(dtype: torch.dtype) -> bool:
    return BF16_DOT and dtype == torch.bfloat16


@njit(inline="always")
def address(array: np.ndarray) -> np.int64:
    return np.int64(array.ctypes.data)


@njit(inline="always")
def scratch(words: int) -> np.ndarray:
    """Memory that starts on a cache line, since a load that straddles two takes twice as long."""
    memory = np.empty(words + 16, np.float32)
    start = -address(memory) % 64 // 4
    return memory[start : start + words]


def use_torch_threads() -> int:
    """Give the kernels as many threads as torch has, so that one setting governs both."""
    threads = min(torch.get_num_threads(), config.NUMBA_NUM_THREADS)
    set_num_threads(threads)
    return threads
