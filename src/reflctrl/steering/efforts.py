"""From what a caller asks for to a control, and whether a direction has what that needs."""

import shlex

from ..errors import ReflctrlError
from ..options import DEFAULT_EFFORT, Effort, require_choice
from .control import Control
from .direction import Direction

# These need no direction. The others are what `tune` found.
_UNTUNED = {"none": Control(think=False), "high": Control()}


def levels_of(direction: Direction | None) -> dict[str, Control]:
    return {**(direction.efforts if direction else {}), **_UNTUNED}


def default_effort(direction: Direction | None) -> Effort | None:
    return DEFAULT_EFFORT if DEFAULT_EFFORT in levels_of(direction) else None


def control_for(
    direction: Direction | None,
    model_name: str | None,
    effort: Effort | None,
    strength: float | None = None,
    control: Control | None = None,
) -> Control:
    if effort is None:
        return (control or Control()).overridden(strength=strength)
    require_choice("effort", effort, Effort)
    if strength is not None or control is not None:
        raise ReflctrlError("an effort sets the strength and the rest; give one or the other")
    if effort not in (levels := levels_of(direction)):
        raise missing("effort levels", "tune", model_name)
    return levels[effort]


def check_control(
    control: Control, direction: Direction | None, model_name: str | None, depth: int
) -> None:
    places, gate = control.places(depth), direction and direction.gate
    if control.gated and not gate:
        raise missing("gate", "tune", model_name)
    if control.steers and not direction:
        raise missing("direction", "fit", model_name)
    if control.steers and control.where == "sentence" and direction and direction.sentence is None:
        raise missing("direction for sentences", "fit", model_name)
    if gate and control.settled_strength and not places[:, gate.depth :].any():
        raise ReflctrlError(
            f"settled_strength acts from layer {gate.depth} on, once the gate is read, and none "
            "of those layers is steered"
        )


def missing(part: str, command: str, model_name: str | None) -> ReflctrlError:
    return ReflctrlError(
        f"found no {part} for {model_name or 'this model'}; run `reflctrl {command} "
        f"--model {shlex.quote(model_name or 'MODEL')} --out direction.safetensors`, then pass "
        "--direction direction.safetensors (in Python, direction=)"
    )
