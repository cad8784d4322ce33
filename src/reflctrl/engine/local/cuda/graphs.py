"""Replaying a decode step as one CUDA graph, since launching its kernels takes longer than they do.

A graph fixes every shape and address. Batches are therefore padded to a few sizes, by repeating
their last row, which stores the same keys and values in the same slot again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..batch import Batch, Output


@dataclass(frozen=True)
class _Graph:
    inputs: Batch
    outputs: Output
    replay: Callable[[], None]


class Graphs:
    def __init__(self, device: torch.device, most_rows: int, most_blocks: int) -> None:
        """`most_blocks` is the length of the longest sequence."""
        self._device, self._most_rows, self._most_blocks = device, most_rows, most_blocks
        self._graphs: dict[tuple[object, ...], _Graph] = {}
        self._pool: Any = None

    def suit(self, batch: Batch) -> bool:
        """Long prompts keep the device busy without a graph."""
        return len(batch.tokens) <= self._most_rows and len(batch.sampled) > 0

    def clear(self) -> None:
        self._graphs, self._pool = {}, None

    def replay(self, compute: Callable[[Batch], Output], batch: Batch) -> Output:
        """`compute(batch)`, with padding after its readings. The next replay overwrites it."""
        rows = len(batch.tokens)
        rows = 1 << (rows - 1).bit_length() if rows < 16 else rows + -rows % 16
        # Steering and reading have graphs of their own, so passes without them pay nothing.
        key = (rows, batch.places, *batch.tensors())
        inputs = self._graphs[key].inputs if key in self._graphs else self._blank(batch, rows)
        for name, tensor in batch.tensors().items():
            padded = tensor[torch.arange(rows).clamp(max=len(tensor) - 1)]
            corner = tuple(map(slice, padded.shape))
            getattr(inputs, name)[corner].copy_(padded, non_blocking=True)
        if key not in self._graphs:
            self._graphs[key] = _Graph(inputs, *self._capture(lambda: compute(inputs)))
        graph = self._graphs[key]
        graph.replay()
        return graph.outputs._replace(logits=graph.outputs.logits[: len(batch.sampled)])

    def _blank(self, batch: Batch, rows: int) -> Batch:
        blanks = {
            name: tensor.new_zeros(
                (rows, self._most_blocks) if name == "tables" else (rows, *tensor.shape[1:]),
                device=self._device,
            )
            for name, tensor in batch.tensors().items()
        }
        return replace(batch, spans=[], places=batch.places, **blanks)

    def _capture(self, run: Callable[[], Output]) -> tuple[Output, Callable[[], None]]:
        with torch.cuda.device(self._device):
            run()  # compiles kernels and allocates the cache, neither of which can be captured
            graph = torch.cuda.CUDAGraph()
            # One pool serves all graphs, because each result is used up before the next replay.
            with torch.cuda.graph(
                graph, self._pool, torch.cuda.Stream(), capture_error_mode="thread_local"
            ):
                outputs = run()
        self._pool = graph.pool()
        return outputs, graph.replay
