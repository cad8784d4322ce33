"""What each control does, and how that differs from a reference on the same questions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import intervals
from .arms import UNSTEERED, Arm
from .folder import Result
from .intervals import Estimate
from .study import Study

Samples = list[list[Result]]  # of each question

SHARES: dict[str, Callable[[Result], float]] = {
    "accuracy": lambda result: result.correct,
    "cut_off": lambda result: result.cut_off,
    "unanswered": lambda result: result.given is None,
}
_MEANS: dict[str, Callable[[Result], float]] = {
    "thinking_tokens": lambda result: result.thinking_tokens,
    "total_tokens": lambda result: result.total_tokens,
    "reflection_steps": lambda result: result.reflection_steps,
}
_MEDIANS = ("thinking_tokens", "total_tokens")


@dataclass(frozen=True)
class Summary:
    """A change in a share is a difference, and any other a fraction of the reference."""

    control: str
    responses: int
    questions: int
    levels: dict[str, Estimate]
    reference: str
    paired: int  # questions that the reference has too
    changes: dict[str, Estimate]

    def fields(self) -> dict[str, Any]:
        fields = {"control": self.control, "n": self.responses, "questions": self.questions}
        fields |= {"reference": self.reference, "paired_questions": self.paired}
        for name, level in self.levels.items():
            fields |= level.fields(name)
            if change := self.changes.get(name):
                fields |= change.fields(f"{name}_change") | {f"{name}_verdict": change.verdict}
        return fields


def summarise(study: Study, reference: str = UNSTEERED) -> list[Summary]:
    summaries = []
    for control, own in study.results.items():
        comparable = control != reference and reference in study.results
        shared = study.shared_questions([control, reference]) if comparable else []
        pair = ([study.results[name][q] for q in shared] for name in (control, reference))
        samples = [own[question] for question in sorted(own)]
        summaries.append(
            Summary(
                control,
                sum(map(len, samples)),
                len(samples),
                _levels(samples) | _medians(samples),
                reference,
                len(shared),
                _changes(*pair) if shared else {},
            )
        )
    return summaries


def on_shared_questions(study: Study, arms: list[Arm]) -> dict[Arm, dict[str, Estimate]]:
    """Each arm's levels on the questions that all have answered, if there are any."""
    questions = study.shared_questions(arm.name for arm in arms)
    return {a: _levels([study.results[a.name][q] for q in questions]) for a in arms if questions}


def _levels(samples: Samples) -> dict[str, Estimate]:
    responses = sum(map(len, samples))
    reflecting = _means(samples, lambda result: result.reflection_share * result.thinking_tokens)
    thinking = _means(samples, _MEANS["thinking_tokens"])
    return {
        **{name: intervals.share(_means(samples, of), responses) for name, of in SHARES.items()},
        **{name: intervals.mean(_means(samples, of)) for name, of in _MEANS.items()},
        "reflection_share": intervals.part_of(reflecting, thinking),
    }


def _medians(samples: Samples) -> dict[str, Estimate]:
    resampled = _resampled_medians(samples).items()
    return {name: intervals.resampled(values, len(samples)) for name, values in resampled}


def _changes(samples: Samples, reference: Samples) -> dict[str, Estimate]:
    changes = {}
    each = min(sum(map(len, side)) for side in (samples, reference)) / len(samples)
    for name, of in SHARES.items():
        changes[name] = intervals.share_change(_means(samples, of), _means(reference, of), each)
    for name, of in _MEANS.items():
        changes[name] = intervals.mean_change(_means(samples, of), _means(reference, of))
    own, theirs = _resampled_medians(samples), _resampled_medians(reference)
    with np.errstate(divide="ignore", invalid="ignore"):
        for name in own:
            changes[name] = intervals.resampled(own[name] / theirs[name] - 1, len(samples))
    return changes


def _means(samples: Samples, of: Callable[[Result], float]) -> np.ndarray:
    return np.array([sum(map(of, results)) / len(results) for results in samples])


def _resampled_medians(samples: Samples) -> dict[str, np.ndarray]:
    return {
        f"median_{name}": intervals.medians(tuple(tuple(map(_MEANS[name], s)) for s in samples))
        for name in _MEDIANS
    }
