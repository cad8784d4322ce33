"""A pass's chunks as one flat row of tokens, and what the rule says about each."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...steering.rule import Rule
from ...steering.sites import Places, places_in
from .sequence import Chunk

Kind = TypeVar("Kind")


class Output(NamedTuple):
    """Of the rows in a batch's `sampled`, `read` and `gated`."""

    logits: Tensor
    activations: Tensor | None = None
    settled: Tensor | None = None
    streams: Tensor | None = None


@dataclass(frozen=True)
class Batch:
    """Everything that a pass depends on. A row is a token that is fed in."""

    spans: list[range]  # each chunk's positions
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    owners: Tensor  # [rows]: the chunk
    tables: Tensor  # [chunks, blocks]: where each chunk's sequence is cached
    sampled: Tensor  # the rows that need logits
    read: Tensor | None = None  # the rows whose activations are wanted
    gated: Tensor | None = None  # the rows at which the gate is read
    gains: Tensor | None = None  # [rows, site, layer, kind]
    settled_gains: Tensor | None = None  # likewise
    places: Places = frozenset()  # at which either has any

    @classmethod
    def of(cls, chunks: list[Chunk], rule: Rule, depth: int) -> "Batch":
        """Built on the host, which knows every token already, so no device is waited for."""
        spans = [range(chunk.start, chunk.end) for chunk in chunks]
        tables = np.zeros((len(chunks), max(len(c.sequence.blocks) for c in chunks)), np.int64)
        tokens: list[int] = []
        sampled: list[int] = []
        for table, chunk in zip(tables, chunks, strict=True):
            table[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
            tokens += chunk.tokens
            sampled += range(len(tokens) - chunk.samples, len(tokens))
        positions = torch.tensor([position for span in spans for position in span])
        owners = torch.tensor([index for index, span in enumerate(spans) for _ in span])
        return cls(
            spans,
            torch.tensor(tokens),
            positions,
            owners,
            torch.from_numpy(tables),
            torch.tensor(sampled, dtype=torch.long),
            _rows_to_read(chunks, rule, owners, positions),
            *_steering(chunks, rule, owners, positions, depth),
        )

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> "Batch":
        moved = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return replace(self, **moved)  # type: ignore[arg-type]

    def hand_out(self, output: Output, chunks: list[Chunk]) -> None:
        """Give each chunk what was read at its positions."""
        if self.read is not None and output.activations is not None:
            for row, reading in zip(self.read, output.activations.cpu(), strict=False):
                chunks[self.owners[row]].activations[int(self.positions[row])] = reading.clone()
        if self.gated is not None and output.settled is not None and output.streams is not None:
            readings = zip(self.gated, output.settled.tolist(), output.streams, strict=False)
            for row, settled, stream in readings:
                chunk, position = chunks[self.owners[row]], int(self.positions[row])
                chunk.settled[position] = settled
                if chunk.sequence.request.keep_streams:
                    chunk.streams[position] = stream.to("cpu", copy=True)


def _steering(
    chunks: list[Chunk], rule: Rule, owners: Tensor, positions: Tensor, depth: int
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Places]:
    """`gated`, `gains`, `settled_gains` and `places`. A pass with none runs without hooks."""
    controls = [chunk.sequence.request.control for chunk in chunks]
    if not any(control.steers or control.gated for control in controls):
        return None, None, None, frozenset()
    states = torch.tensor([state for chunk in chunks for state in chunk.states[1:]])
    generated = positions >= torch.tensor([c.sequence.prompt_length for c in chunks])[owners]
    gated = torch.tensor([c.gated for c in controls])[owners] & rule.gated(states, generated)

    places: set[tuple[int, ...]] = set()

    def gains(strengths: list[float]) -> Tensor | None:
        kinds = [
            c.where if strength else None for c, strength in zip(controls, strengths, strict=True)
        ]
        rows = _each_by_its_kind(
            kinds, owners, lambda where: rule.steered(where, states, generated)
        )
        if not rows.any():
            return None
        own = np.array([strengths[n] * controls[n].places(depth) for n in owners[rows].tolist()])
        places.update(places_in(np.abs(own).sum(0)))
        zeros = torch.zeros(len(owners), *own.shape[1:], dtype=torch.float32)
        return zeros.index_put_((rows,), torch.from_numpy(own))

    return (
        gated.nonzero()[:, 0] if gated.any() else None,
        gains([control.strength for control in controls]),
        gains([control.settled_strength for control in controls]),
        frozenset(places),
    )


def _rows_to_read(
    chunks: list[Chunk], rule: Rule, owners: Tensor, positions: Tensor
) -> Tensor | None:
    kinds = [chunk.sequence.request.capture for chunk in chunks]
    if not any(kinds):
        return None
    before = torch.tensor([state for chunk in chunks for state in chunk.states[:-1]])
    after = torch.tensor([state for chunk in chunks for state in chunk.states[1:]])
    wanted = _each_by_its_kind(kinds, owners, lambda capture: rule.captured(capture, before, after))
    wanted &= positions >= torch.tensor([chunk.sequence.read for chunk in chunks])[owners]
    return wanted.nonzero()[:, 0] if wanted.any() else None


def _each_by_its_kind(
    kinds: list[Kind | None], owners: Tensor, choose: Callable[[Kind], Tensor]
) -> Tensor:
    """The rows that `choose` picks when it is asked about their own chunk's kind."""
    chosen = torch.zeros_like(owners, dtype=torch.bool)
    for kind in filter(None, set(kinds)):
        chosen |= torch.tensor([own == kind for own in kinds])[owners] & choose(kind)
    return chosen
