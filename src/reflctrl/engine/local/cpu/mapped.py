"""Weights that transformers has left in the checkpoint's memory-mapped files."""

import ctypes
import mmap
import sys

import psutil
from torch import Tensor


class MappedFiles:
    """Only Linux tells where files are mapped. Elsewhere no tensor counts as being in one."""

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
