"""What to do to one request. The paper's method and each of its baselines is a `Control`."""

import operator
import sys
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
        where: Add it at each step's delimiter or each sentence's end inside the thinking, or at
            every generated token.
        layers: The layers to steer; by default all but the first and last six.
        sites: The sublayer outputs to steer.
        nowait: Ban the NoWait words inside the thinking.
        budget: Close the thinking once it has this many tokens.
        think: False switches thinking off in the prompt.
        settled_strength: More strength, as far as the gate finds the answer settled.
        exit_above: Close the thinking at a sentence's end where the gate's reading is above this.
        end_loops: Close a thinking that only repeats itself.
    """

    strength: float = 0.0
    where: Where = "step"
    layers: Collection[int] | None = None
    sites: Collection[Site] = SITES
    nowait: bool = False
    budget: int | None = None
    think: bool = True
    settled_strength: float = 0.0
    exit_above: float | None = None
    end_loops: bool = False

    def __post_init__(self) -> None:
        for name in ("strength", "settled_strength"):
            self._require_number(name, -MAX_STRENGTH, MAX_STRENGTH)
        if self.exit_above is not None:
            self._require_number("exit_above", 0, 1)
        require_choice("where", self.where, Where)
        if self.settled_strength and self.where == "all-token":
            raise ReflctrlError("settled_strength needs the gate, which is not read at all tokens")
        if self.budget is not None:
            require_count("budget", self.budget, 0)
        sites = [self.sites] if isinstance(self.sites, str) else list(self.sites)
        for site in sites or [None]:
            require_choice("a site", site, Site)
        # Canonical forms, so that equal controls compare and hash alike.
        object.__setattr__(self, "sites", tuple(site for site in SITES if site in sites))
        if self.layers is not None:
            layers = tuple(sorted(set(map(operator.index, self.layers))))
            if not layers:
                raise ReflctrlError("layers is empty, so nothing would be steered")
            object.__setattr__(self, "layers", layers)

    def _require_number(self, name: str, least: int, most: int) -> None:
        value: Any = getattr(self, name)
        if not isinstance(value, Real) or not least <= float(value) <= most:
            raise ReflctrlError(
                f"{name} must be a finite number from {least} to {most}, not {value!r}"
            )
        object.__setattr__(self, name, float(value))

    @property
    def steers(self) -> bool:
        return bool(self.strength or self.settled_strength)

    @property
    def gated(self) -> bool:
        """Whether it reads the gate."""
        return bool(self.settled_strength) or self.exit_above is not None

    @property
    def ends_thinking(self) -> bool:
        return self.budget is not None or self.exit_above is not None or self.end_loops

    @property
    def deadline(self) -> int:
        """The tokens after which the thinking is closed, unless the gate or a loop comes first."""
        return sys.maxsize if self.budget is None else min(self.budget, sys.maxsize)

    @property
    def threshold(self) -> float:
        """The reading above which the thinking is closed. No reading is above 1."""
        return 1 if self.exit_above is None else self.exit_above

    @property
    def constrains(self) -> bool:
        """Whether it bans or forces tokens."""
        return self.nowait or self.ends_thinking

    @property
    def steering(self) -> "Control":
        """The part that changes activations. The rest only chooses among tokens."""
        return replace(self, nowait=False, budget=None, exit_above=None, end_loops=False)

    def overridden(self, **settings: Any) -> "Control":
        """A copy with those of `settings` that are not None."""
        return replace(self, **{k: value for k, value in settings.items() if value is not None})

    def places(self, depth: int) -> np.ndarray:
        """Ones where it steers, as `[site, layer, kind]`. The kinds are of `Direction.kinds`."""
        layers = default_layers(depth) if self.layers is None else self.layers
        if outside := [layer for layer in layers if not 0 <= layer < depth]:
            raise ReflctrlError(f"the model has layers 0 to {depth - 1}, and no layer {outside[0]}")
        places = np.zeros((len(SITES), depth, 2), np.float32)
        sites, kind = [SITES.index(site) for site in self.sites], int(self.where == "sentence")
        places[np.ix_(sites, list(layers), [kind])] = 1
        return places


def default_layers(depth: int) -> range:
    """All but the first and last six; below 24 layers, all but the outer quarters."""
    margin = min(6, depth // 4)
    return range(margin, depth - margin)
