"""Norms, gates and rotations as one kernel each, where transformers spends several operators.

Only families of the fast path get these, and the tests hold each to transformers' logits.
"""

import math
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic
from torch import Tensor, nn

from ..attention import Scoring
from .linear import PackedLinear
from .simd import FLOATS, LANES, Emitter, address
from .softmax import exp

_PLAIN_ATTENTION = {"LlamaAttention", "Qwen2Attention", "Qwen3Attention", "SmolLM3Attention"}


def fuse(model: Any) -> None:
    """For a model whose linear layers are packed and whose activations are float32."""
    for name, module in reversed(list(model.named_modules())):  # children first
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
            model.set_submodule(name, Norm(module))  # Gemma's, which adds 1, has no such field
        elif _is_silu_gated(module):
            model.set_submodule(name, GatedMLP(module))
        elif type(module).__name__ in _PLAIN_ATTENTION:
            model.set_submodule(name, Attention(module))


def _is_silu_gated(module: Any) -> bool:
    return (
        dict(module.named_children()).keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"}
        and type(module.act_fn).__name__.startswith("SiLU")
        and module.up_proj.out_features % LANES == 0
    )


class Norm(nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self._weight, self._epsilon = norm.weight.detach().numpy(), norm.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        values = x.numpy()
        rows = np.ascontiguousarray(values).reshape(-1, len(self._weight))
        return torch.from_numpy(normalise(rows, self._weight, self._epsilon).reshape(values.shape))


class GatedMLP(nn.Module):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self._layers: list[PackedLinear] = [mlp.gate_proj, mlp.up_proj, mlp.down_proj]

    def forward(self, x: Tensor) -> Tensor:
        (gate, up, down), values = self._layers, x.numpy()
        rows = values.reshape(-1, values.shape[-1])
        hidden = up.multiply(rows)
        _gate(hidden, gate.multiply(rows))
        return torch.from_numpy(down.multiply(hidden).reshape(values.shape))


class Attention(nn.Module):
    def __init__(self, attention: Any) -> None:
        super().__init__()
        self._layer, self._size = attention.layer_idx, attention.head_dim
        self._inputs = [attention.q_proj, attention.k_proj, attention.v_proj]
        self._output = attention.o_proj
        self._norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        self._rotates = getattr(attention, "use_rope", True)
        window = getattr(attention, "sliding_window", None)
        self._scoring = Scoring(attention.scaling, window, softcap=None, sinks=None)

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **options: Any
    ) -> tuple[Tensor, None]:
        (rows,) = hidden_states.numpy()
        heads = [layer.multiply(rows).reshape(len(rows), -1, self._size) for layer in self._inputs]
        for index, norm in enumerate(self._norms):
            heads[index] = norm(torch.from_numpy(heads[index])).numpy()
        if self._rotates:
            cos, sin = (np.ascontiguousarray(each.numpy()[0]) for each in position_embeddings)
            _rotate(heads[0], cos, sin)
            _rotate(heads[1], cos, sin)
        mixed = options["attend"](self._layer, *map(torch.from_numpy, heads), self._scoring)
        out = self._output.multiply(mixed.numpy().reshape(len(rows), -1))
        return torch.from_numpy(out[None]), None


@njit(cache=True, nogil=True)
def _rotate(heads: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    half = heads.shape[2] // 2
    for row in range(len(heads)):
        for head in heads[row]:
            low, high = head[:half], head[half:]
            for i in range(half):
                a, b = low[i], high[i]
                low[i], high[i] = (
                    a * cos[row, i] - b * sin[row, i],
                    b * cos[row, i] + a * sin[row, i],
                )


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def normalise(x: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    out = np.empty_like(x)
    for row in range(len(x)):
        squares = np.float32(0)
        for i in range(len(weight)):
            squares += x[row, i] * x[row, i]
        factor = np.float32(1 / math.sqrt(squares / len(weight) + epsilon))
        for i in range(len(weight)):
            out[row, i] = x[row, i] * factor * weight[i]
    return out


@intrinsic
def _gate_vector(_: Any, values: Any, gates: Any) -> Any:
    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        emit = Emitter(builder)
        value, gate = (emit.read(place, FLOATS) for place in arguments)
        # The sigmoid, from an exponential that cannot overflow.
        small = exp(emit, emit.fneg(emit.math("fabs", gate)))
        above = emit.select(emit.fcmp_ordered("<", gate, FLOATS(None)), small, FLOATS(1.0))
        sigmoid = emit.fdiv(above, emit.fadd(small, FLOATS(1.0)))
        emit.write(arguments[0], emit.fmul(emit.fmul(value, gate), sigmoid))

    return types.void(types.int64, types.int64), generate


@njit(parallel=True, cache=True, nogil=True)
def _gate(values: np.ndarray, gates: np.ndarray) -> None:
    """`values *= silu(gates)`"""
    for vector in prange(values.size // LANES):
        offset = np.int64(vector) * LANES * 4
        _gate_vector(address(values) + offset, address(gates) + offset)
