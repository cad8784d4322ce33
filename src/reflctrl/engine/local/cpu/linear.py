"""Linear layers whose weights are laid out once, in the order that the kernels read them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from . import floats, int8
from .simd import PANEL, allocate, bits, use_torch_threads


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Contiguous, with zeros up to a multiple of `rows` and `columns`."""
    extra = (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
    return (pad(matrix, extra) if any(extra) else matrix).contiguous()


class PackedLinear(nn.Module):
    """Takes the place of an `nn.Linear`. A row's result does not depend on the other rows."""

    def __init__(self, linear: nn.Linear, quantise: bool) -> None:
        super().__init__()
        self.out_features = linear.out_features
        self.bias = None if linear.bias is None else linear.bias.detach().float()
        self._group = int8.GROUP if quantise else 1
        weight = _padded(linear.weight.detach(), PANEL, self._group)
        self._width, depth = weight.shape
        count = self._width // PANEL
        if quantise:
            shape = (count, depth // int8.GROUP, int8.WORDS + 1, PANEL)
            self._panels = allocate(*shape, dtype=torch.int32).numpy()
            int8.pack(bits(weight), self._panels)
        else:
            self._panels = bits(allocate(count, depth, PANEL, dtype=weight.dtype))
            floats.pack(bits(weight), self._panels)
        self._add_product = int8.add_product if quantise else floats.add_product

    def forward(self, x: Tensor) -> Tensor:
        rows = _padded(x.reshape(-1, x.shape[-1]).float(), 1, self._group)
        out = torch.zeros(len(rows), self._width, dtype=torch.float32)
        self._add_product(rows.numpy(), self._panels, out.numpy())
        if self._width != self.out_features:
            out = out[:, : self.out_features].contiguous()
        if self.bias is not None:
            out += self.bias
        return out.view(*x.shape[:-1], self.out_features).to(x.dtype)


def pack_model(model: Any, quantise: bool, known_family: bool) -> None:
    """Replace the model's linear layers, one at a time so that memory holds each only once."""
    use_torch_threads()
    names = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    for name in names:
        linear = model.get_submodule(name)
        packed = PackedLinear(linear, quantise)
        if not known_family:  # some read it directly; it stays mapped from the file until then
            packed.weight = linear.weight
        model.set_submodule(name, packed)

    # The kernels work in float32, so the rest does too, which saves two casts a product. Experts
    # keep their own weights, and with them the checkpoint's activations.
    embedding = model.get_input_embeddings()
    others = [p for p in model.parameters() if p is not embedding.weight]
    if known_family and all(parameter.ndim == 1 for parameter in others):
        for parameter in others:
            parameter.data = parameter.data.float()
        embedding.register_forward_hook(lambda _module, _args, output: output.float())
