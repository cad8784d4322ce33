"""Finding where in a trace the answer settled, and fitting the gate to recognise such places."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...engine.protocol import Request, Update
from ...errors import TooLittleData
from ...evaluation.grading import mark
from ...reasoner import Reasoner
from ...steering.gate import Gate
from ..regression import FOLDS, regress
from .inquiry import Inquiry, Thinking, forced_answer

Examples = dict[str, np.ndarray]  # a trace's `features`, `settled` and `positions`, by sentence

_DEPTH = 0.6  # as a share of the layers; the rest are left for the gate to steer
_MOST_EXAMPLES = 64  # from one trace, so that long ones do not swamp the others
_PARTS = 4  # into which each round of trials cuts the stretch that is in doubt
RECIPE = _DEPTH, _MOST_EXAMPLES, _PARTS


def blank_gate(layers: int, hidden: int) -> Gate:
    """One that says nothing, but has the engine read where the fitted one will."""
    return Gate(max(round(_DEPTH * layers), 1), torch.zeros(hidden), 0.0)


class _Reading(Thinking):
    def __init__(self, reasoner: Reasoner, request: Request) -> None:
        super().__init__(reasoner, replace(request, keep_streams=True))
        self.features: dict[int, Tensor] = {}

    def take(self, update: Update) -> bool:
        self.features |= update.streams
        return super().take(update)


def label_trace(reasoner: Reasoner, request: Request) -> Inquiry[Examples]:
    """A sentence's end is settled if the answer forced there, and later, is the trace's last.

    A few rounds of trials close in on the last place where it is another. Trying every sentence
    would cost more than the trace did.
    """
    yield (run := _Reading(reasoner, request))
    ends = [position for position in run.features if run.transcript.ends_sentence(position)]
    final = (yield from forced_answer(reasoner, run, len(run.tokens))) if ends else None
    if final is None:
        return {}
    unsettled, settled = -1, len(ends)
    while settled - unsettled > 1:
        cuts = {unsettled + (settled - unsettled) * part // _PARTS for part in range(_PARTS)}
        for trial in sorted(cuts - {unsettled}, reverse=True):
            answer = yield from forced_answer(reasoner, run, ends[trial] + 1)
            if answer is None or not mark(f"\\boxed{{{answer}}}", final).correct:
                unsettled = trial
                break
            settled = trial
    every = list(run.features)
    positions = np.unique(np.take(every, np.linspace(0, len(every) - 1, _MOST_EXAMPLES, dtype=int)))
    return {
        "features": np.stack([run.features[position].numpy() for position in positions]),
        # A decimal point is never settled, so that the gate learns to steer none.
        "settled": np.isin(positions, ends[settled:]),
        "positions": positions,
    }


def fit_gate(traces: list[Examples]) -> dict[str, np.ndarray]:
    """Its `weights` and its `bias`."""
    labelled = [trace for trace in traces if trace]
    settling = sum(trace["settled"].any() for trace in labelled)
    working = sum(not trace["settled"].all() for trace in labelled)
    if min(settling, working) < FOLDS:
        raise TooLittleData(
            f"too few traces to fit the gate: of {len(traces)}, {len(labelled)} led to a short "
            f"answer, {settling} had sentences after it was settled and {working} before, and each "
            f"kind needs {FOLDS}. Use more questions that have a short answer and take some thought"
        )
    features = np.concatenate([trace["features"] for trace in labelled])
    questions = np.repeat(range(len(labelled)), [len(trace["settled"]) for trace in labelled])
    settled = np.concatenate([trace["settled"] for trace in labelled])
    weights, bias = regress(features, settled, questions, np.logspace(-4, -1, 7))
    return {"weights": weights.astype(np.float32), "bias": np.array([bias])}
