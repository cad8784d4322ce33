"""Linear layers whose weights are laid out once, in the order that the kernels read them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from . import floats, int8
from .simd import PANEL, allocate, bits, use_torch_threads


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Contiguous, with zeros up to a multiple of `rows` and `columns`."""
    extra = (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
    return (pad(matrix, extra) if any(extra) else matrix).contiguous()


class PackedWeights:
    """A row's product does not depend on the other rows."""

    def __init__(self, weight: Tensor, kind: Literal["exact", "int8", "rough"]) -> None:
        self._group = 1 if kind == "exact" else int8.GROUP
        weight = _padded(weight, PANEL, self._group)
        count, groups = len(weight) // PANEL, weight.shape[1] // self._group
        if kind == "exact":
            self._panels = bits(allocate(count, groups, PANEL, dtype=weight.dtype))
            floats.pack(bits(weight), self._panels)
        elif kind == "int8":
            self._panels = allocate(count, groups, int8.WORDS + 1, PANEL, dtype=torch.int32).numpy()
            int8.pack(bits(weight), self._panels)
        else:
            words = int8.WORDS // 2 + 1
            self._panels = allocate(count, groups, words, PANEL, dtype=torch.uint32).numpy()
            int8.pack_rough(bits(weight), self._panels)
        self._add_product = floats.add_product if kind == "exact" else int8.add_product

    def multiply(self, rows: Tensor) -> Tensor:
        """float32 `[rows, outputs]`, with the outputs padded to whole panels."""
        out = torch.zeros(len(rows), len(self._panels) * PANEL, dtype=torch.float32)
        self._add_product(_padded(rows, 1, self._group).numpy(), self._panels, out.numpy())
        return out


class PackedLinear(nn.Module):
    """Takes the place of an `nn.Linear`."""

    def __init__(self, linear: nn.Linear, quantise: bool, with_rough: bool = False) -> None:
        super().__init__()
        self.out_features = linear.out_features
        self.bias = None if linear.bias is None else linear.bias.detach().float()
        weight = linear.weight.detach()
        self.weights = self.true = PackedWeights(weight, "int8" if quantise else "exact")
        self.rough = PackedWeights(weight, "rough") if with_rough else self.true

    def forward(self, x: Tensor) -> Tensor:
        out = self.weights.multiply(x.reshape(-1, x.shape[-1]).float())
        if out.shape[1] != self.out_features:
            out = out[:, : self.out_features].contiguous()
        if self.bias is not None:
            out += self.bias
        return out.view(*x.shape[:-1], self.out_features).to(x.dtype)


def pack_model(model: Any, quantise: bool, with_rough: bool, keep: bool) -> list[PackedLinear]:
    """Replace the model's linear layers, one at a time so that memory holds each only once.

    `keep` leaves each layer its `weight`, which some families read directly.
    """
    use_torch_threads()
    layers = []
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        linear = model.get_submodule(name)
        layers.append(PackedLinear(linear, quantise, with_rough))
        if keep:
            layers[-1].weight = linear.weight
        model.set_submodule(name, layers[-1])
    return layers


def widen_activations(model: Any) -> None:
    """The kernels work in float32. If the rest of a packed model does too, nothing is cast."""
    embedding = model.get_input_embeddings()
    for parameter in model.parameters():
        if parameter is not embedding.weight:
            parameter.data = parameter.data.float()
    embedding.register_forward_hook(lambda _module, _args, output: output.float())


@contextmanager
def rough_weights(layers: list[PackedLinear]) -> Iterator[None]:
    try:
        for layer in layers:
            layer.weights = layer.rough
        yield
    finally:
        for layer in layers:
            layer.weights = layer.true
