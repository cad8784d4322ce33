"""Reading, and adding to, what a model's sublayers put into the residual stream."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .direction import Direction
from .gate import Gate, share_of_strength
from .layers import decoder_layers, site_modules

Places = frozenset[tuple[int, ...]]  # site, layer and kind


def places_in(mask: np.ndarray) -> Places:
    return frozenset(map(tuple, np.argwhere(mask).tolist()))


class Sites:
    """Call `prepare` before a forward pass. Rows are the pass's tokens, flattened."""

    def __init__(self, model: Any, direction: Direction | None) -> None:
        self._layers = [(layer, site_modules(layer)) for layer in decoder_layers(model)]
        self.depth = len(self._layers)
        self._device = model.device
        self._read: dict[tuple[int, int], Tensor] = {}
        self.use(direction)
        self.prepare()

    def use(self, direction: Direction | None) -> None:
        self.direction = direction
        self._vectors = [each.to(self._device) for each in direction.kinds] if direction else []
        gate = direction and direction.gate
        self._gate = gate and replace(gate, weights=gate.weights.to(self._device))

    def prepare(
        self,
        gains: Tensor | None = None,
        settled_gains: Tensor | None = None,
        read_gate: bool = False,
        rows_to_read: Tensor | None = None,
    ) -> None:
        """Gains are `[rows, site, layer, kind]`. With `read_gate`, the pass sets the two below."""
        self._gains, self._settled_gains, self._rows_to_read = gains, settled_gains, rows_to_read
        self._read_gate = read_gate
        self.streams: Tensor | None = None  # what the gate reads: [rows, hidden]
        self.settled: Tensor | None = None  # [rows]

    @contextmanager
    def attached(self, places: Places) -> Iterator[None]:
        """Hooks take time, so there are only those that `places` and the prepared pass need."""
        gate = self._gate
        first = gate.depth if gate and self._read_gate and self._gains is None else 0
        with ExitStack() as hooks:
            if gate:
                before, _ = self._layers[gate.depth - 1]
                hooks.enter_context(before.register_forward_hook(partial(self._visit_gate, gate)))
            for number, (layer, modules) in enumerate(self._layers):
                for site, module in enumerate(modules):
                    kinds = [k for k in (0, 1) if (site, number, k) in places and number >= first]
                    if kinds or self._rows_to_read is not None:
                        scale = getattr(layer, "residual_multiplier", 1.0)  # Granite scales
                        visit = partial(self._visit, site, number, kinds, scale)
                        hooks.enter_context(module.register_forward_hook(visit))
            yield

    def take_readings(self) -> Tensor:
        """The last pass's outputs before steering, as float32 `[rows, site, layer, hidden]`."""
        readings = [self._read.pop(place) for place in sorted(self._read)]
        return torch.stack(readings, dim=1).unflatten(1, (-1, self.depth))

    def _visit(self, site: int, layer: int, kinds: list[int], scale: float, *call: Any) -> Any:
        output = _first(result := call[-1])
        rows = output.flatten(end_dim=-2)
        if self._rows_to_read is not None:
            self._read[site, layer] = rows[self._rows_to_read].float() * scale
        if self._gains is None or not kinds:
            return None
        for kind in kinds:
            gains = self._gains[:, site, layer, kind, None].to(output.device)
            vector = self._vectors[kind][site, layer].to(output.device)
            rows = torch.addcmul(rows, gains, vector, value=1 / scale)
        output = rows.to(output.dtype).view_as(output)
        return (output, *result[1:]) if isinstance(result, tuple) else output

    def _visit_gate(self, gate: Gate, _module: Any, _args: Any, result: Any) -> None:
        if not self._read_gate:
            return
        self.streams = _first(result).flatten(end_dim=-2).to(self._device, torch.float32, copy=True)
        self.settled = (self.streams @ gate.weights + gate.bias).sigmoid()
        if self._settled_gains is not None:
            added = share_of_strength(self.settled).view(-1, 1, 1, 1) * self._settled_gains
            self._gains = added if self._gains is None else self._gains + added


def _first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result
