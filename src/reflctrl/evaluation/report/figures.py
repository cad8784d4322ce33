"""The paper's Figures 2 to 5, for whichever controls a study has.

Each figure uses only the questions that all of its controls have answered.
"""

import io
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ...files import digest
from ...steering.control import default_layers
from ..arms import Arm, main_curve, variant_of
from ..intervals import Estimate
from ..study import Study
from ..summary import on_shared_questions

Points = dict[Arm, dict[str, Estimate]]

_LABELS = {
    "accuracy": "Accuracy",
    "thinking_tokens": "Thinking tokens",
    "total_tokens": "All tokens",
    "reflection_steps": "Reflection steps",
}
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "reflctrl",  # so that the same results give the same file
    "text.parse_math": False,
}
_MARKERS = "sD^vP*X"


class Drawing(NamedTuple):
    file: str
    caption: str
    svg: str


def draw(study: Study) -> list[Drawing]:
    arms = study.arms
    stepwise, everywhere = main_curve(arms), main_curve(arms, "all-token")
    efforts = [arm for arm in arms if arm.effort]
    sentences = [arm for arm in main_curve(arms, "sentence") if arm != Arm()]
    baselines = [a for a in arms if not a.control.strength and not a.effort and a != Arm()]
    baselines += sentences
    ranged = [arm for arm in arms if arm.control.layers and arm.control.where == "step"]
    layered = ranged + [a for a in arms if any(a == _on_default_layers(r) for r in ranged)]
    depth = study.manifest.settings["layers"]

    def by_strength(figure: Figure, points: Points) -> None:
        for axes, name in zip(figure.subplots(1, 2), ("accuracy", "reflection_steps"), strict=True):
            _against_strength(axes, name, stepwise, points, "stepwise")

    def by_tokens(figure: Figure, points: Points) -> None:
        panels = figure.subplots(1, 2, sharey=True)
        for axes, name in zip(panels, ("thinking_tokens", "total_tokens"), strict=True):
            label = "stepwise, by strength" if len(stepwise) > 1 else "unsteered"
            _against_tokens(axes, name, stepwise, points, label, "o-")
            if efforts:
                _against_tokens(axes, name, efforts, points, "by effort", "h-")
            for index, arm in enumerate(baselines):
                _against_tokens(
                    axes, name, [arm], points, arm.name, _MARKERS[index % len(_MARKERS)]
                )

    def by_place(figure: Figure, points: Points) -> None:
        first, second, third = figure.subplots(1, 3)
        for label, curve in (("stepwise", stepwise), ("all-token", everywhere)):
            _against_strength(first, "accuracy", curve, points, label)
            _against_strength(second, "thinking_tokens", curve, points, label)
            _against_tokens(third, "thinking_tokens", curve, points, label, "o")

    def by_layers(figure: Figure, points: Points) -> None:
        several = len({_on_default_layers(arm) for arm in points}) > 1
        order = sorted(points, key=lambda a: (_on_default_layers(a).name, _skipped(a, depth)))
        labels = [
            "first {}, last {}".format(*_skipped(arm, depth))
            + f" ({_on_default_layers(arm).name})" * several
            for arm in order
        ]
        panels = figure.subplots(1, 2, sharey=True)
        for axes, name in zip(panels, ("accuracy", "thinking_tokens"), strict=True):
            values, errors = _bars([points[arm][name] for arm in order])
            axes.errorbar(values, range(len(order)), xerr=errors, fmt="o", elinewidth=0.8)
            _label(axes.xaxis, name)
        panels[0].set_yticks(range(len(order)), labels)
        panels[0].set_ylabel("Layers skipped")

    wanted: list[tuple[int, str, list[Arm], Callable[[Figure, Points], None]]] = [
        (2, "Accuracy and reflection by strength", stepwise, by_strength),
        (3, "Accuracy against tokens", stepwise + efforts + baselines, by_tokens),
        (4, "Stepwise against all-token steering", stepwise + everywhere, by_place),
        (5, "Skipping layers", layered, by_layers),
    ]
    drawings = []
    for number, title, own, plot in wanted:
        if len(set(own)) < 2 or (plot is by_place and len(everywhere) < 2):
            continue
        if points := on_shared_questions(study, own):
            count = len(study.shared_questions(arm.name for arm in own))
            variant = "" if plot is by_layers else variant_of(own)
            caption = f"Figure {number}. {title}{variant}: {count:,} questions, 95% intervals."
            drawings.append(Drawing(f"{_stem(study)}-{number}.svg", caption, _svg(plot, points)))
    return drawings


def _svg(plot: Callable[[Figure, Points], None], points: Points) -> str:
    with matplotlib.rc_context(_STYLE):
        figure, text = Figure((10, 3.8), layout="constrained"), io.StringIO()
        plot(figure, points)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        if len(labels) > 1:
            figure.legend(handles, labels, loc="outside upper center", ncols=min(len(labels), 6))
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def _against_strength(axes: Any, name: str, curve: list[Arm], points: Points, label: str) -> None:
    values, errors = _bars([points[arm][name] for arm in curve])
    strengths = [arm.control.strength for arm in curve]
    axes.errorbar(strengths, values, errors, fmt="o-", elinewidth=0.8, capsize=2, label=label)
    axes.set_xlabel("Strength")
    _label(axes.yaxis, name)


def _against_tokens(
    axes: Any, name: str, curve: list[Arm], points: Points, label: str, style: str
) -> None:
    (x, across), (y, up) = (_bars([points[a][n] for a in curve]) for n in (name, "accuracy"))
    _, _, bars = axes.errorbar(x, y, up, across, fmt=style, elinewidth=0.8, label=label)
    for each in bars:
        each.set_alpha(0.4)
    for arm, place in zip(curve, zip(x, y, strict=True), strict=True):
        if len(curve) > 1 or arm.effort:
            text = arm.effort or f"{arm.control.strength:g}"
            axes.annotate(text, place, (4, 5), textcoords="offset points", fontsize=8)
    _label(axes.xaxis, name)
    _label(axes.yaxis, "accuracy")


def _bars(estimates: list[Estimate]) -> tuple[list[float], list[list[float]]]:
    """The values, and how far their intervals reach below and above."""
    values = [estimate.value or 0 for estimate in estimates]
    ends = [(v, e.interval or (v, v)) for v, e in zip(values, estimates, strict=True)]
    return values, [[abs(interval[side] - value) for value, interval in ends] for side in (0, 1)]


def _label(axis: Any, name: str) -> None:
    axis.set_label_text(_LABELS[name])
    if name == "accuracy":
        axis.set_major_formatter(PercentFormatter(1))


def _on_default_layers(arm: Arm) -> Arm:
    return Arm.named(re.sub("/layers:[^/]*", "", arm.name))


def _skipped(arm: Arm, depth: int) -> tuple[int, int]:
    layers = arm.control.layers or default_layers(depth)
    return min(layers), depth - 1 - max(layers)


def _stem(study: Study) -> str:
    """A file name that no other study in a report has."""
    identity = digest([study.manifest.settings["weights"], study.manifest.data["digest"]])
    return re.sub(r"\W+", "-", study.data)[:60] + f"-{identity[:4]}"
