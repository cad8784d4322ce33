"""One layer's block cache and the attention over it, in plain torch operators for any device."""

from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor

from .batch import Batch
from .blocks import BLOCK, blocks_for

CacheTypes = tuple[torch.dtype, torch.dtype]  # of keys and of values


@dataclass(frozen=True)
class Scoring:
    """How a layer turns dot products into weights."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None  # [heads]


class LayerCache(Protocol):
    """Queries, keys, values and outputs are all `[rows, heads, size]`."""

    def __init__(self, like: Tensor, types: CacheTypes, capacity: int) -> None: ...

    def reserve(self, blocks: int) -> None: ...

    def store(self, keys: Tensor, values: Tensor, batch: Batch) -> None: ...

    def attend(self, queries: Tensor, batch: Batch, scoring: Scoring) -> Tensor: ...


class TorchCache:
    """Keys and values are `[blocks, heads, BLOCK, size]`."""

    def __init__(self, like: Tensor, types: CacheTypes, capacity: int) -> None:
        _, heads, size = like.shape
        self.keys, self.values = (like.new_zeros(0, heads, BLOCK, size, dtype=t) for t in types)

    def reserve(self, blocks: int) -> None:
        if blocks > len(self.keys):
            more = self.keys.new_zeros(blocks - len(self.keys), *self.keys.shape[1:])
            self.keys, self.values = torch.cat([self.keys, more]), torch.cat([self.values, more])

    def store(self, keys: Tensor, values: Tensor, batch: Batch) -> None:
        blocks = batch.tables[batch.owners, batch.positions // BLOCK]
        slots = batch.positions % BLOCK
        self.keys[blocks, :, slots] = keys.to(self.keys.dtype)
        self.values[blocks, :, slots] = values.to(self.keys.dtype)

    def attend(self, queries: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
        """Neighbouring chunks of one length go together."""
        outputs, row, first = [], 0, 0
        for length, run in groupby(batch.spans, key=len):
            ends = [span.stop for span in run]
            rows, shape = slice(row, row + length * len(ends)), (len(ends), length)
            tables = batch.tables[first : first + len(ends), : blocks_for(max(ends))]
            alike, positions = queries[rows].unflatten(0, shape), batch.positions[rows].view(shape)
            outputs.append(self._attend_alike(alike, positions, tables, scoring).flatten(0, 1))
            row, first = rows.stop, first + len(ends)
        return torch.cat(outputs)

    def _attend_alike(
        self, queries: Tensor, positions: Tensor, tables: Tensor, scoring: Scoring
    ) -> Tensor:
        # b: chunk, t: query token, h: key head, g: query head of its group, d: size, s: cached
        keys, values = (x[tables].transpose(1, 2).flatten(2, 3) for x in (self.keys, self.values))
        grouped = queries.unflatten(2, (keys.shape[1], -1)).to(keys.dtype)
        scores = torch.einsum("bthgd,bhsd->bhgts", grouped, keys).float() * scoring.scale
        if scoring.softcap:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        age = positions[:, None, None, :, None] - torch.arange(keys.shape[2], device=keys.device)
        scores.masked_fill_((age < 0) | (age >= (scoring.window or keys.shape[2])), -torch.inf)
        weights = scores.softmax(-1)
        if scoring.sinks is not None:
            sinks = scoring.sinks.view(keys.shape[1], -1, 1, 1)
            weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
        output = torch.einsum("bhgts,bhsd->bthgd", weights.to(values.dtype), values)
        return output.flatten(2, 3).to(queries.dtype)
