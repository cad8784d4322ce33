"""Telling whether two sets of weights are the same model, whatever they are called."""

from dataclasses import dataclass
from typing import Any

import torch

from ..files import digest
from .layers import decoder_layers

# Above what rounding to bfloat16 changes (0.2%), and below what training does.
_TOLERANCE = 0.004


@dataclass(frozen=True)
class Identity:
    """A name for messages, and a few weights to compare. A hash would not survive a cast."""

    name: str
    samples: dict[str, list[float]]

    @classmethod
    def of(cls, model: Any) -> "Identity":
        layers = decoder_layers(model)
        middle = [p for p in layers[len(layers) // 2].parameters() if p.ndim == 2]
        weights = {"embedding": model.get_input_embeddings().weight, "layer": middle[0]}
        samples = {
            name: weight.detach()[:64][-8:, :16].float().flatten().tolist()
            for name, weight in weights.items()
            # Quantised and offloaded weights cannot be compared.
            if weight.is_floating_point() and weight.itemsize > 1 and not weight.is_meta
        }
        return cls(model.name_or_path or f"an unnamed {type(model).__name__}", samples)

    def matches(self, other: "Identity") -> bool:
        shared = self.samples.keys() & other.samples.keys()
        if not shared:
            return self.name == other.name
        pairs = [(torch.tensor(self.samples[k]), torch.tensor(other.samples[k])) for k in shared]
        return all(a.shape == b.shape and a.dist(b) <= _TOLERANCE * a.norm() for a, b in pairs)


def fingerprint(model: Any) -> str:
    """Stricter than an `Identity`: it differs if training has touched any one matrix."""
    ends = (weight.detach().flatten()[-16:].float() for weight in model.parameters())
    return digest([end.tolist() for end in ends])
