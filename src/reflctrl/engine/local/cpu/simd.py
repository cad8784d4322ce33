"""The vocabulary that the kernels' inner loops are written in.

A matrix product is fast only while its accumulators stay in vector registers, which Numba's
auto-vectoriser does not arrange. The inner loops are therefore Numba intrinsics that spell out
vector operations. LLVM lowers them to whatever instructions the processor has.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import config, set_num_threads
from numba.core import cgutils, codegen

FEATURES = set((config.CPU_FEATURES or codegen.get_host_cpu_features()).split(","))
LANES = 16 if "+avx512bw" in FEATURES else 8  # 32-bit values in a register
PANEL = 2 * LANES  # columns of a tile
TILE_ROWS = 6  # 6 x 2 accumulators and their operands fill AVX2's 16 registers

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
Vector = ir.VectorType
Value = Any  # an LLVM value


class Emitter:
    """An LLVM builder that addresses memory by plain integers."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def __getattr__(self, instruction: str) -> Callable[..., Value]:
        return getattr(self.builder, instruction)

    def offset(self, address: Value, index: Value | int, stride: Value | int = 1) -> Value:
        index, stride = (I64(n) if isinstance(n, int) else n for n in (index, stride))
        return self.add(address, self.mul(index, stride))

    def read(self, address: Value, kind: ir.Type) -> Value:
        return self.load(self.inttoptr(address, kind.as_pointer()), align=1)

    def write(self, address: Value, value: Value) -> None:
        self.store(value, self.inttoptr(address, value.type.as_pointer()), align=1)

    def variable(self, initial: Value) -> Value:
        return cgutils.alloca_once_value(self.builder, initial)

    def repeat(self, count: Value | int) -> Any:
        return cgutils.for_range(self.builder, I64(count) if isinstance(count, int) else count)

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

    def prefetch(self, address: Value) -> None:
        """Start moving a line to the L2 cache. Any address is allowed."""
        pointer = self.inttoptr(address, I8.as_pointer())
        self.llvm("prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    def for_row_count(self, rows: Value, emit: Callable[[int], None]) -> None:
        """Emit one unrolled body for each height that a tile can have."""
        for count in range(1, TILE_ROWS + 1):
            with self.if_then(self.icmp_signed("==", rows, I64(count))):
                emit(count)


# NumPy has no bfloat16 and Numba no float16, so kernels see their bits under these types.
_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float32: torch.float32}


def bits(tensor: torch.Tensor) -> np.ndarray:
    """A float tensor as a kernel takes it, without a copy."""
    return tensor.view(_CARRIERS[tensor.dtype]).numpy()


def allocate(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    """Zeros aligned to a cache line. NumPy asks for huge pages, which stream faster."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = torch.from_numpy(np.zeros(size + 64, np.uint8))
    start = -memory.data_ptr() % 64
    return memory[start : start + size].view(dtype).view(shape)


def use_torch_threads() -> int:
    """Give the kernels as many threads as torch has, so that one setting governs both."""
    threads = min(torch.get_num_threads(), config.NUMBA_NUM_THREADS)
    set_num_threads(threads)
    return threads
