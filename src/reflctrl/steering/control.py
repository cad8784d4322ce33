"""What to do to one request. The paper's method and each of its baselines is a `Control`."""

import operator
from collections.abc import Collection
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from ..errors import ReflctrlError
from ..options import SITES, Site, Where, require_choice, require_count

MAX_STRENGTH = 100


@dataclass(frozen=True)
class Control:
    """`Control()` is the plain model.

    Attributes:
        strength: The multiple of the direction to add. Negative means less reflection.
        where: Add it at each step's delimiter inside the thinking, or at every generated token.
        layers: The layers to steer; by default all but the first and last six.
        sites: The sublayer outputs to steer.
        nowait: Ban the NoWait words inside the thinking.
        budget: Close the thinking once it has this many tokens.
        think: False switches thinking off in the prompt.
    """

    strength: float = 0.0
    where: Where = "step"
    layers: Collection[int] | None = None
    sites: Collection[Site] = SITES
    nowait: bool = False
    budget: int | None = None
    think: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.strength, Real) or not abs(self.strength) <= MAX_STRENGTH:
            raise ReflctrlError(
                f"strength must be a finite number from -{MAX_STRENGTH} to {MAX_STRENGTH}, "
                f"not {self.strength!r}"
            )
        require_choice("where", self.where, Where)
        if self.budget is not None:
            require_count("budget", self.budget, 0)
        sites = [self.sites] if isinstance(self.sites, str) else list(self.sites)
        for site in sites or [None]:
            require_choice("a site", site, Site)
        # Canonical forms, so that equal controls compare and hash alike.
        object.__setattr__(self, "strength", float(self.strength))
        object.__setattr__(self, "sites", tuple(site for site in SITES if site in sites))
        if self.layers is not None:
            layers = tuple(sorted(set(map(operator.index, self.layers))))
            if not layers:
                raise ReflctrlError("layers is empty, so nothing would be steered")
            object.__setattr__(self, "layers", layers)

    @property
    def constrains(self) -> bool:
        """Whether it bans or forces tokens."""
        return self.nowait or self.budget is not None

    def overridden(self, **settings: Any) -> "Control":
        """A copy with those of `settings` that are not None."""
        return replace(self, **{k: value for k, value in settings.items() if value is not None})

    def gains(self, depth: int) -> np.ndarray:
        """The strength at each `[site, layer]` of a model with `depth` layers."""
        layers = default_layers(depth) if self.layers is None else self.layers
        if outside := [layer for layer in layers if not 0 <= layer < depth]:
            raise ReflctrlError(f"the model has layers 0 to {depth - 1}, and no layer {outside[0]}")
        gains = np.zeros((len(SITES), depth), np.float32)
        gains[np.ix_([SITES.index(site) for site in self.sites], list(layers))] = self.strength
        return gains


def default_layers(depth: int) -> range:
    """All but the first and last six; below 24 layers, all but the outer quarters."""
    margin = min(6, depth // 4)
    return range(margin, depth - margin)
