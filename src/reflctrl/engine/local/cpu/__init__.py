"""CPU operators, compiled by Numba for the processor at hand."""

from .attention import attend
from .linear import pack_model, rough_weights, widen_activations

__all__ = ["attend", "pack_model", "rough_weights", "widen_activations"]
