# mypy: disable-error-code="no-untyped-def"
"""Attention that reads the block cache in place, with shapes that do not depend on lengths.

Triton takes a kernel's annotations as its own types, so its arguments have no Python ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention import Scoring, TorchCache
from ..batch import Batch
from ..blocks import BLOCK

_PROGRAMS, _MOST_PARTS = 256, 16  # few rows are split along their context, to occupy the device


class TritonCache(TorchCache):
    def store(self, keys: Tensor, values: Tensor, batch: Batch) -> None:
        rows, heads, size = keys.shape
        new = keys.contiguous(), values.contiguous()
        with torch.cuda.device_of(keys):
            _store[rows, heads](
                *new, self.keys, self.values, *_places(batch), size, BLOCK, _tile(size)
            )

    def attend(self, queries: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
        rows, heads, size = queries.shape
        key_heads = self.keys.shape[1]
        parts = min(max(_PROGRAMS // (rows * key_heads), 1), _MOST_PARTS)
        outputs = queries.new_empty(rows, heads, parts, size, dtype=torch.float32)
        masses = queries.new_empty(rows, heads, parts, dtype=torch.float32)  # logarithms
        with torch.cuda.device_of(queries):
            _attend[rows, key_heads, parts](
                queries.contiguous(),
                self.keys,
                self.values,
                outputs,
                masses,
                *_places(batch),
                float(scoring.scale),
                scoring.window or 1 << 30,
                float(scoring.softcap or 0),
                heads // key_heads,
                size,
                BLOCK,
                _tile(heads // key_heads),
                _tile(size),
            )
        if scoring.sinks is not None:
            masses = torch.cat([masses, scoring.sinks.expand(rows, -1)[..., None]], -1)
        if masses.shape[2] > 1:
            outputs = (masses.softmax(-1)[..., :parts, None] * outputs).sum(2, keepdim=True)
        return outputs[:, :, 0].to(queries.dtype)


def _places(batch: Batch) -> tuple[Tensor, int, Tensor, Tensor]:
    return batch.tables, batch.tables.stride(0), batch.owners, batch.positions


def _tile(length: int) -> int:
    return max(triton.next_power_of_2(length), 16)  # the least that `tl.dot` takes


@triton.jit(do_not_specialize=["table_stride"])
def _store(
    new_keys,
    new_values,
    keys,
    values,
    tables,
    table_stride,
    owners,
    positions,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE_TILE: tl.constexpr,
):
    row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    position, d = tl.load(positions + row), tl.arange(0, SIZE_TILE)
    block = tl.load(tables + tl.load(owners + row) * table_stride + position // BLOCK)
    source = (row * heads + head) * SIZE + d
    target = ((block * heads + head) * BLOCK + position % BLOCK) * SIZE + d
    tl.store(keys + target, tl.load(new_keys + source, d < SIZE), d < SIZE)
    tl.store(values + target, tl.load(new_values + source, d < SIZE), d < SIZE)


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    queries,
    keys,
    values,
    outputs,
    masses,
    tables,
    table_stride,
    owners,
    positions,
    scale,
    window,
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
):
    """One group of query heads, over every `parts`-th block of one row's context."""
    row, key_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_heads, parts = tl.num_programs(1), tl.num_programs(2)
    g, s, d = tl.arange(0, GROUP_TILE), tl.arange(0, BLOCK), tl.arange(0, SIZE_TILE)[None, :]
    heads = (row * key_heads + key_head) * GROUP + g
    real = (g < GROUP)[:, None] & (d < SIZE)
    query = tl.load(queries + heads[:, None] * SIZE + d, real, 0.0).to(keys.dtype.element_ty)
    table = tables + tl.load(owners + row) * table_stride
    end = tl.load(positions + row).to(tl.int32) + 1
    start = tl.maximum(end - window, 0)

    top = tl.full([GROUP_TILE], float("-inf"), tl.float32)
    total = tl.zeros([GROUP_TILE], tl.float32)
    output = tl.zeros([GROUP_TILE, SIZE_TILE], tl.float32)
    for index in range(start // BLOCK + part, tl.cdiv(end, BLOCK), parts):
        seen = (index * BLOCK + s >= start) & (index * BLOCK + s < end)
        places = ((tl.load(table + index) * key_heads + key_head) * BLOCK + s[:, None]) * SIZE + d
        key = tl.load(keys + places, seen[:, None] & (d < SIZE), 0.0)
        value = tl.load(values + places, seen[:, None] & (d < SIZE), 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP != 0:  # tanh, which Triton's core lacks
            scores = SOFTCAP * (1 - 2 / (1 + tl.exp(2 * scores / SOFTCAP)))
        scores = tl.where(seen[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        output *= shrink[:, None]
        output += tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        top = new_top

    total = tl.maximum(total, 1.0)  # changes only a part with no blocks, whose top is -inf
    tl.store(outputs + (heads[:, None] * parts + part) * SIZE + d, output / total[:, None], real)
    tl.store(masses + heads * parts + part, top + tl.log(total), g < GROUP)
