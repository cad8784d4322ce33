"""Memory by the page, so that only what is in use takes any. The advice is for Linux only."""

import ctypes
import math
import mmap
import sys
from contextlib import suppress

import psutil
import torch
from torch import Tensor

_SMALL_START = 4 << 20  # bytes


def allocate(*shape: int, dtype: torch.dtype, gradual: bool = False) -> Tensor:
    """Aligned zeros that take memory only once written, which `calloc` does not promise.

    They get huge pages, except at the start of `gradual` memory, where one would be mostly empty.
    """
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
            if gradual:
                memory.madvise(mmap.MADV_NOHUGEPAGE, 0, _SMALL_START)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class MappedFiles:
    """Knows the weights that transformers has left in the checkpoint's memory-mapped files."""

    def __init__(self) -> None:
        maps = psutil.Process().memory_maps(grouped=False) if sys.platform == "linux" else []
        ends = (each.addr.split("-") for each in maps if each.path.startswith("/"))
        self._ranges = [range(int(start, 16), int(stop, 16)) for start, stop in ends]

    def __contains__(self, tensor: Tensor) -> bool:
        return any(tensor.data_ptr() in addresses for addresses in self._ranges)

    def release(self, tensor: Tensor) -> None:
        """Give a mapped tensor's pages back. They are read from the file again if it is used."""
        if tensor in self:
            start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
            size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
            arguments = ctypes.c_void_p(start), ctypes.c_size_t(max(size, 0)), mmap.MADV_DONTNEED
            ctypes.CDLL(None).madvise(*arguments)
