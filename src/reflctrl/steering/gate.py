"""The gate: how sure it is that more thinking would not change the answer."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Gate:
    """A logistic regression on one position's residual stream, after the first `depth` layers.

    It needs no other position, so caching and preemption cannot change it, and it is known in
    time to set the strength in the layers that follow.
    """

    depth: int
    weights: Tensor  # [hidden]
    bias: float


def share_of_strength(settled: Tensor) -> Tensor:
    """Nothing up to even odds, so a model that may still need to reflect is left as it is."""
    return (2 * settled - 1).clamp(min=0)
