"""Reading, and adding to, what a model's sublayers put into the residual stream."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..options import SITES
from .direction import Direction
from .gate import share_of_strength
from .layers import decoder_layers, site_modules


class Sites:
    """Call `prepare` before a forward pass. Rows are the pass's tokens, flattened."""

    def __init__(self, model: Any, direction: Direction | None) -> None:
        self._layers = [
            (site_modules(layer), getattr(layer, "residual_multiplier", 1.0))  # Granite scales
            for layer in decoder_layers(model)
        ]
        self.depth = len(self._layers)
        self._device = model.device
        self._read: dict[tuple[int, int], Tensor] = {}
        self.use(direction)
        self.prepare()

    def use(self, direction: Direction | None) -> None:
        self.direction = direction
        gate = direction and direction.gate
        self._vectors = direction.kinds.to(self._device) if direction else torch.empty(0)
        self._gate_weights = gate.weights.to(self._device) if gate else torch.empty(0)
        self._gate_bias = torch.tensor(gate.bias if gate else 0.0, device=self._device)

    def prepare(
        self,
        gains: Tensor | None = None,
        settled_gains: Tensor | None = None,
        read_gate: bool = False,
        rows_to_read: Tensor | None = None,
    ) -> None:
        """Gains are `[rows, site, layer, kind]`. With `read_gate`, the pass sets `settled`."""
        self._gains, self._settled_gains, self._rows_to_read = gains, settled_gains, rows_to_read
        self._gate_depth = len(self._gate_weights) if read_gate else 0
        self._logit = self._gate_bias
        self.settled: Tensor | None = None  # [rows]

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, (modules, scale) in enumerate(self._layers):
                for site, module in enumerate(modules):
                    visit = partial(self._visit, site, layer, scale)
                    hooks.enter_context(module.register_forward_hook(visit))
            yield

    def take_readings(self) -> Tensor:
        """The last pass's outputs before steering, as float32 `[rows, site, layer, hidden]`."""
        readings = [self._read.pop(place) for place in sorted(self._read)]
        return torch.stack(readings, dim=1).unflatten(1, (-1, self.depth))

    def _visit(self, site: int, layer: int, scale: float, _m: Any, _args: Any, result: Any) -> Any:
        output = result[0] if isinstance(result, tuple) else result
        rows, gains = output.flatten(end_dim=-2), self._gains
        if self._rows_to_read is not None:
            self._read[site, layer] = rows[self._rows_to_read].float() * scale
        if layer < self._gate_depth:
            own = rows.to(self._device, torch.float32)
            self._logit = torch.addmv(self._logit, own, self._gate_weights[layer], alpha=scale)
            if (layer, site) == (self._gate_depth - 1, len(SITES) - 1):
                self._finish_gate()
        if gains is None:
            return None
        factors = (
            each.to(output.device) for each in (gains[:, site, layer], self._vectors[site, layer])
        )
        output = (
            torch.addmm(rows.float(), *factors, alpha=1 / scale).to(output.dtype).view_as(output)
        )
        return (output, *result[1:]) if isinstance(result, tuple) else output

    def _finish_gate(self) -> None:
        self.settled = self._logit.sigmoid()
        if self._settled_gains is not None:
            added = share_of_strength(self.settled).view(-1, 1, 1, 1) * self._settled_gains
            self._gains = added if self._gains is None else self._gains + added
