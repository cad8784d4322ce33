"""The places in a model where a direction is read and added."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ReflctrlError

_ATTENTION = ("self_attn", "linear_attn", "attn", "attention")
_MLP = ("mlp", "feed_forward", "block_sparse_moe")
# Families that normalise a sublayer's output before adding it. `post_attention_layernorm` alone
# tells nothing: in Llama it is the MLP's input norm.
_POST_NORMS = (
    ("post_attention_layernorm", "post_feedforward_layernorm"),  # Gemma, OLMo, EXAONE
    ("post_self_attn_layernorm", "post_mlp_layernorm"),  # GLM-4
)


def _site_modules(layer: nn.Module) -> list[nn.Module]:
    children = dict(layer.named_children())
    for names in _POST_NORMS:
        if all(name in children for name in names):
            return [children[name] for name in names]
    found = [[children[name] for name in names if name in children] for names in (_ATTENTION, _MLP)]
    if any(len(modules) != 1 for modules in found):
        raise ReflctrlError(
            f"cannot steer {type(layer).__name__}: it needs one attention and one MLP sublayer, "
            f"and has {', '.join(children)}"
        )
    return [modules[0] for modules in found]


def shape_of(model: Any) -> tuple[int, int]:
    """Its layers, and the size of what each adds."""
    config = model.config.get_text_config()
    return config.num_hidden_layers, config.hidden_size


def decoder_layers(model: Any) -> nn.ModuleList:
    depth, _ = shape_of(model)
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise ReflctrlError(f"cannot steer {type(model).__name__}: it has no list of decoder layers")


class Sites:
    """What each attention and MLP sublayer adds to the residual stream.

    Set `gains` and `rows_to_read` before a forward pass. Rows are the pass's tokens, flattened.
    """

    def __init__(self, model: Any, vectors: Tensor | None) -> None:
        self._layers = [
            (_site_modules(layer), getattr(layer, "residual_multiplier", 1.0))  # Granite scales
            for layer in decoder_layers(model)
        ]
        self.depth = len(self._layers)
        self._device = model.device
        self.vectors = (
            None if vectors is None else vectors.to(self._device)
        )  # [site, layer, hidden]
        self.gains: Tensor | None = None  # [rows, site, layer]
        self.rows_to_read: Tensor | None = None
        self._read: dict[tuple[int, int], Tensor] = {}

    def use(self, vectors: Tensor) -> None:
        """In place, because a captured graph holds their address."""
        if self.vectors is None:
            self.vectors = vectors.to(self._device, copy=True)
        else:
            self.vectors.copy_(vectors)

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
        if self.rows_to_read is not None:
            self._read[site, layer] = output.flatten(end_dim=-2)[self.rows_to_read].float() * scale
        if self.gains is None or self.vectors is None:
            return None
        gains = self.gains[:, site, layer].view(*output.shape[:-1], 1).to(output.device)
        vector = self.vectors[site, layer].to(output.device)
        output = torch.addcmul(output, gains, vector, value=1 / scale).to(output.dtype)
        return (output, *result[1:]) if isinstance(result, tuple) else output
