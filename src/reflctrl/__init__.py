"""A dial for self-reflection in open reasoning models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .calibration.fit import fit as fit
    from .calibration.tuning.tune import tune as tune
    from .errors import ReflctrlError as ReflctrlError
    from .evaluation.datasets import Trace as Trace
    from .evaluation.grading import grade as grade
    from .reasoner import Reasoner as Reasoner
    from .reasoner import load as load
    from .reasoning.tags import Tags as Tags
    from .reasoning.transcript import Response as Response
    from .steering.control import Control as Control
    from .steering.direction import Direction as Direction
    from .steering.steer import steer as steer

# Imported on first use: torch takes seconds to load, and `reflctrl --help` should not.
_HOMES = {
    "Control": "steering.control",
    "Direction": "steering.direction",
    "Reasoner": "reasoner",
    "ReflctrlError": "errors",
    "Response": "reasoning.transcript",
    "Tags": "reasoning.tags",
    "Trace": "evaluation.datasets",
    "fit": "calibration.fit",
    "grade": "evaluation.grading",
    "load": "reasoner",
    "steer": "steering.steer",
    "tune": "calibration.tuning.tune",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
