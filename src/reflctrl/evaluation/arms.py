"""The methods that a run compares, and their names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, cast

from ..errors import ReflctrlError
from ..options import SITES, Effort, ReadAt, Where, layer_range, require_choice
from ..steering.control import Control

_CONCISE = "Be concise."


@dataclass(frozen=True)
class Arm:
    """One method. Its name says all of it, as in `strength:-0.48/layers:0-29/site:mlp`."""

    control: Control = field(default_factory=Control)
    concise: bool = False
    read_at: ReadAt = "delimiter"  # of the direction that it steers with
    effort: Effort | None = None  # stands for the control that the direction has for it

    @classmethod
    def named(cls, name: str) -> "Arm":
        method, *details = name.split("/")
        match method.split(":"):
            case ["unsteered"]:
                arm = cls()
            case ["strength", value]:
                arm = cls(Control(_number(value, float, name)))
            case ["all-token" | "sentence" as where, value]:
                arm = cls(Control(_number(value, float, name), cast(Where, where)))
            case ["effort", level]:
                require_choice("an effort", level, Effort)
                arm = cls(effort=cast(Effort, level))
            case ["nowait"]:
                arm = cls(Control(nowait=True))
            case ["budget", value]:
                arm = cls(Control(budget=_number(value, int, name)))
            case ["concise"]:
                arm = cls(concise=True)
            case ["no-think"]:
                arm = cls(Control(think=False))
            case _:
                raise ReflctrlError(
                    f"unknown control {name!r}; the baselines are nowait, all-token:STRENGTH, "
                    "sentence:STRENGTH, budget:TOKENS, concise and no-think"
                )
        for detail in details:
            if not (found := re.fullmatch(r"(layers|site|read-at):(.+)", detail)):
                raise ReflctrlError(f"unknown part {detail!r} of the control {name!r}")
            arm = arm.varied(**{found[1].replace("-", "_"): found[2]})
        return arm

    @property
    def name(self) -> str:
        control = self.control
        if control.strength:
            parts = [f"{'strength' if control.where == 'step' else control.where}:"]
            parts[0] += f"{control.strength:.12g}"
            if layers := control.layers:
                parts.append(f"layers:{min(layers)}-{max(layers)}")
            if control.sites != SITES:
                parts += [f"site:{site}" for site in control.sites]
            return "/".join(parts + ["read-at:first-token"] * (self.read_at == "first-token"))
        names = {
            "nowait": control.nowait,
            f"budget:{control.budget}": control.budget is not None,
            "concise": self.concise,
            "no-think": not control.think,
            f"effort:{self.effort}": self.effort is not None,
        }
        return next((name for name, applies in names.items() if applies), "unsteered")

    @property
    def variant(self) -> str:
        """How its layers, sites and direction depart from the paper's."""
        return self.name.partition("/")[2]

    def varied(
        self, layers: str | None = None, site: str | None = None, read_at: Any = None
    ) -> "Arm":
        """With other layers, sites or direction. A method that does not steer has none."""
        sites = None if site == "both" else site
        control = self.control.overridden(layers=layer_range(layers), sites=sites)
        varied = replace(self, control=control, read_at=read_at or self.read_at)
        return varied if control.strength else self

    def prompt(self, text: str) -> str:
        return f"{text} {_CONCISE}" if self.concise else text


UNSTEERED = Arm().name


def arms_of(
    names: Iterable[str], layers: Iterable[str | None] = (), sites: Iterable[str | None] = ()
) -> list[Arm]:
    """The unsteered model, then each named method with each range of layers and each site."""
    kinds = product(map(Arm.named, [UNSTEERED, *names]), layers or [None], sites or [None])
    varied = (arm.varied(own_layers, site) for arm, own_layers, site in kinds)
    return [Arm.named(name) for name in dict.fromkeys(arm.name for arm in varied)]


def main_curve(arms: list[Arm], where: Where = "step") -> list[Arm]:
    """The unsteered arm, and the most that differ only in strength, in order of strength."""
    variants: dict[str, list[Arm]] = defaultdict(list)
    for arm in arms:
        if arm.control.strength and arm.control.where == where:
            variants[arm.variant].append(arm)
    steered = max((variants[name] for name in sorted(variants)), key=len, default=[])
    return sorted([arm for arm in arms if arm == Arm()] + steered, key=lambda a: a.control.strength)


def variant_of(arms: list[Arm]) -> str:
    """To follow a title, so that an ablation is not taken for the paper's method."""
    return "".join(f", {variant}" for variant in sorted({arm.variant for arm in arms}) if variant)


def _number(text: str, kind: type, name: str) -> Any:
    try:
        return kind(text)
    except ValueError as error:
        what = "a whole number" if kind is int else "a number"
        raise ReflctrlError(f"{text!r} in {name!r} is not {what}") from error
