"""The keys and values of all sequences, in blocks, and where one pass's tokens lie in them."""

import math

import torch
from torch import Tensor

from .blocks import BLOCK
from .sequence import Chunk

_GROWTH = 1.15


class Layout:
    """A pass's tokens lie in one flat row. This says whose they are."""

    def __init__(self, chunks: list[Chunk], device: torch.device) -> None:
        self.chunks = chunks
        width = max(len(chunk.sequence.blocks) for chunk in chunks)
        tables = [(chunk.sequence.blocks + [0] * width)[:width] for chunk in chunks]
        owners = [index for index, chunk in enumerate(chunks) for _ in chunk.tokens]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        self.extent = max(map(max, tables)) + 1
        self.tables = torch.tensor(tables, device=device)  # [chunks, blocks]
        self.owners = torch.tensor(owners, device=device)  # [tokens]
        self.positions = torch.tensor(positions, device=device)  # [tokens]
        self.blocks = self.tables[self.owners, self.positions // BLOCK]
        self.slots = self.positions % BLOCK


class LayerCache:
    """Keys are `[blocks, heads, size, BLOCK]` and values `[blocks, heads, BLOCK, padded size]`.

    Both are thereby the right-hand side of a matrix product as they lie, with rows of whole tiles.
    """

    def __init__(self, like: Tensor, dtype: torch.dtype, capacity: int) -> None:
        _, heads, size = like.shape
        self._capacity = capacity
        self.keys = like.new_zeros((0, heads, size, BLOCK), dtype=dtype)
        self.values = like.new_zeros((0, heads, BLOCK, size + -size % BLOCK), dtype=dtype)

    def store(self, keys: Tensor, values: Tensor, layout: Layout) -> None:
        """Write a pass's `[tokens, heads, size]` keys and values."""
        if layout.extent > len(self.keys):
            blocks = min(math.ceil(layout.extent * _GROWTH), self._capacity)
            self.keys, self.values = _grown(self.keys, blocks), _grown(self.values, blocks)
        self.keys[layout.blocks, :, :, layout.slots] = keys.to(self.keys.dtype)
        self.values[layout.blocks, :, layout.slots, : keys.shape[2]] = values.to(self.keys.dtype)


def _grown(storage: Tensor, blocks: int) -> Tensor:
    return torch.cat([storage, storage.new_zeros(blocks - len(storage), *storage.shape[1:])])
