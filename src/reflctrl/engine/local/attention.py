"""Attention over the block cache in plain torch operators, for any device."""

from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from .blocks import blocks_for
from .cache import LayerCache, Layout


@dataclass(frozen=True)
class Scoring:
    """How a layer turns dot products into weights."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None  # [heads]


def attend(queries: Tensor, cache: LayerCache, layout: Layout, scoring: Scoring) -> Tensor:
    """`[tokens, heads, size]` in and out. Neighbouring chunks of one length are batched."""
    outputs, row, first = [], 0, 0
    for length, run in groupby(layout.chunks, key=lambda chunk: len(chunk.tokens)):
        ends = [chunk.end for chunk in run]
        rows, shape = slice(row, row + length * len(ends)), (len(ends), length)
        tables = layout.tables[first : first + len(ends), : blocks_for(max(ends))]
        batch, positions = queries[rows].unflatten(0, shape), layout.positions[rows].view(shape)
        outputs.append(_attend_batch(batch, positions, tables, cache, scoring).flatten(0, 1))
        row, first = rows.stop, first + len(ends)
    return torch.cat(outputs)


def _attend_batch(
    queries: Tensor, positions: Tensor, tables: Tensor, cache: LayerCache, scoring: Scoring
) -> Tensor:
    # b: chunk, t: query token, h: key head, g: query head of its group, d: size, s: cached token
    keys = cache.keys[tables].permute(0, 2, 3, 1, 4).flatten(3)
    values = cache.values[tables, ..., : queries.shape[-1]].transpose(1, 2).flatten(2, 3)
    grouped = queries.unflatten(2, (keys.shape[1], -1)).to(keys.dtype)
    scores = torch.einsum("bthgd,bhds->bhgts", grouped, keys).float() * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    age = positions[:, None, None, :, None] - torch.arange(keys.shape[3], device=keys.device)
    scores.masked_fill_((age < 0) | (age >= (scoring.window or keys.shape[3])), -torch.inf)
    weights = scores.softmax(-1)
    if scoring.sinks is not None:
        sinks = scoring.sinks.view(keys.shape[1], -1, 1, 1)
        weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
    output = torch.einsum("bhgts,bhsd->bthgd", weights.to(values.dtype), values)
    return output.flatten(2, 3).to(queries.dtype)
