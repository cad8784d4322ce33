"""Linear layers that run on the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from . import floats, int8
from .pages import MappedFiles
from .simd import operand, use_torch_threads


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Contiguous, with zeros up to a multiple of `rows` and `columns`."""
    extra = (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
    return (pad(matrix, extra) if any(extra) else matrix).contiguous()


class PackedWeights:
    """A row's product does not depend on the other rows."""

    def __init__(self, weight: Tensor, kind: Literal["exact", "int8", "rough"]) -> None:
        if kind == "exact":
            weight = _padded(weight, floats.COLUMNS, floats.STEP)
            self._kernel, self._weights = floats.multiply, operand(weight)
        else:
            weight = _padded(weight, int8.PANEL, int8.GROUP)
            self._kernel, self._weights = int8.multiply, int8.packed(weight, kind == "rough")
        self._inputs = weight.shape[1]

    def multiply(self, rows: np.ndarray) -> np.ndarray:
        """float32 in and out, with the outputs padded to whole tiles."""
        if missing := self._inputs - rows.shape[1]:
            rows = np.pad(rows, ((0, 0), (0, missing)))
        return self._kernel(np.ascontiguousarray(rows), self._weights)


class PackedLinear(nn.Module):
    """Takes the place of an `nn.Linear`."""

    def __init__(self, linear: nn.Linear, quantise: bool, with_rough: bool = False) -> None:
        super().__init__()
        self.out_features = linear.out_features
        self._bias = None if linear.bias is None else linear.bias.detach().float().numpy()
        weight = linear.weight.detach()
        true = PackedWeights(weight, "int8" if quantise else "exact")
        self._versions = true, PackedWeights(weight, "rough") if with_rough else true
        self.rough = False

    def multiply(self, rows: np.ndarray) -> np.ndarray:
        out = self._versions[self.rough].multiply(rows)
        out = np.ascontiguousarray(out[:, : self.out_features])
        if self._bias is not None:
            out += self._bias
        return out

    def forward(self, x: Tensor) -> Tensor:
        values = x.float().numpy()  # NumPy reshapes in a fraction of torch's time
        out = self.multiply(values.reshape(-1, values.shape[-1]))
        return torch.from_numpy(out.reshape(*values.shape[:-1], self.out_features)).to(x.dtype)


def pack_model(
    model: Any, quantise: bool, with_rough: bool, keep: bool, files: MappedFiles
) -> list[PackedLinear]:
    """Replace the model's linear layers, one at a time so that memory holds each only once.

    `keep` leaves each layer its `weight`, which some families read directly.
    """
    use_torch_threads()
    layers = []
    names = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    for name in reversed(names):  # the largest, the output layer, goes while memory is emptiest
        linear = model.get_submodule(name)
        layers.append(PackedLinear(linear, quantise, with_rough))
        if quantise:
            files.release(linear.weight)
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
            layer.rough = True
        yield
    finally:
        for layer in layers:
            layer.rough = False
