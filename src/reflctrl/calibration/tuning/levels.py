"""Trying the gate's thresholds on held-out questions, and choosing the levels of effort."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression

from ...engine.protocol import Request
from ...evaluation import intervals
from ...evaluation.datasets import Problem
from ...evaluation.grading import mark
from ...reasoner import Reasoner
from ...steering.control import Control
from .inquiry import Inquiry, Run, Thinking, forced_answer

Fields = dict[str, Any]  # of a response, or of a point on the curve

GATED = Control(where="sentence", settled_strength=-1.0, end_loops=True)
# From the most cautious to the boldest, which is kept for `minimal`.
CANDIDATES = [
    replace(GATED, exit_above=threshold)
    for threshold in (0.99, 0.97, 0.93, 0.85, 0.75, 0.6, 0.45, 0.3, 0.15)
]
_MORE = Control(0.48, end_loops=True)


def respond(reasoner: Reasoner, request: Request) -> Inquiry[Fields]:
    yield (run := Run(reasoner, request))
    return _fields(run)


def second_opinion(reasoner: Reasoner, request: Request) -> Inquiry[str | None]:
    """Stands in for an unknown answer. With other draws, it favours no candidate over the model."""
    other = replace(request, control=Control(end_loops=True), seed=request.seed + 1)
    yield (run := Thinking(reasoner, other))
    return (yield from forced_answer(reasoner, run, len(run.tokens)))


def try_candidates(reasoner: Reasoner, request: Request) -> Inquiry[list[Fields]]:
    """Each candidate's response, which is the last one's up to where it would first exit."""
    responses, run, settled = [], None, dict[int, float]()
    for control in CANDIDATES:
        exits = [place for place, value in settled.items() if value > control.threshold]
        replay: list[int] = run.tokens[: min(exits) + 1] if run and exits else []
        # Where the last one ended its thinking at that very place, the two are the same.
        if run is None or (exits and not _closes_after(reasoner, run, len(replay))):
            left = request.max_tokens - len(replay)
            run = Run(reasoner, replace(request, control=control, replay=replay, max_tokens=left))
            yield run
            known = {place: value for place, value in settled.items() if place < len(replay) - 1}
            settled = known | run.settled
        responses.append(_fields(run))
    return responses


def _fields(run: Run) -> Fields:
    """Without the gate's readings, of which a fork has only the last."""
    return asdict(replace(run.transcript.response(), settled=()))


def _closes_after(reasoner: Reasoner, run: Run, length: int) -> bool:
    rule = reasoner.engine.rule
    state = rule.follow(rule.state_after(run.request.prompt), run.tokens[:length])[-1]
    closing = rule.closing_tokens(state)
    return run.tokens[length : length + len(closing)] == closing


def curve(
    problems: list[Problem], unsteered: list[Fields], candidates: list[list[Fields]]
) -> list[Fields]:
    """How each candidate differs from the unsteered model, with paired intervals."""

    def measures(responses: list[Fields]) -> np.ndarray:
        rows = [
            (
                mark(r["answer"], p.gold, p.choices, r["finish_reason"] == "length").correct,
                r["thinking_tokens"],
                r["thinking_tokens"] + r["answer_tokens"],
            )
            for p, r in zip(problems, responses, strict=True)
        ]
        return np.array(rows, float).T

    points, plain = [], measures(unsteered)
    for control, responses in zip(CANDIDATES, zip(*candidates, strict=True), strict=True):
        own = measures(list(responses))
        points.append(
            {"exit_above": control.exit_above}
            | intervals.share_change(own[0], plain[0], 1).fields("accuracy_change")
            | intervals.mean_change(own[1], plain[1]).fields("thinking_tokens_change")
            | intervals.mean_change(own[2], plain[2]).fields("total_tokens_change")
        )
    return points


def choose(points: list[Fields], max_drop: float) -> dict[str, Control]:
    """`max_drop` is in points. Where no candidate saves within it, a level only ends loops."""
    losses = np.array([-100 * point["accuracy_change"] for point in points])
    savings = np.array([-(point["total_tokens_change"] or 0) for point in points])
    # Bolder exits cannot truly lose less, so a lucky result is pooled with its neighbours'.
    losses = np.maximum(losses, isotonic_regression(losses).x).round(9)
    fit = [n for n in range(len(points) - 1) if losses[n] <= max_drop and savings[n] > 0]
    low = medium = Control(end_loops=True)
    if fit:
        shortest = max(fit, key=savings.__getitem__)  # of equals, the most cautious
        safer = [n for n in fit if n < shortest] or [shortest]
        real = (n for n in safer if savings[n] >= savings[shortest] / 2)
        low, medium = CANDIDATES[shortest], CANDIDATES[next(real, safer[-1])]
    return {"minimal": CANDIDATES[-1], "low": low, "medium": medium, "xhigh": _MORE}
