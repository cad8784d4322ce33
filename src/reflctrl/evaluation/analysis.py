"""How much of a model's thinking is reflection, from its text alone."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..reasoning.steps import Keywords, split_steps
from ..reasoning.tags import FAMILIES, Tags
from ..reasoning.transcript import thinking_of
from . import intervals


class StepCounts(NamedTuple):
    steps: int
    reflection_steps: int
    characters: int
    reflection_characters: int


def count_steps(thinking: str, keywords: Keywords) -> StepCounts:
    steps = split_steps(thinking)
    reflections = list(filter(keywords.is_reflection, steps))
    return StepCounts(
        len(steps), len(reflections), sum(map(len, steps)), sum(map(len, reflections))
    )


def analyze(responses: Iterable[str], keywords: Keywords, tags: Tags | None) -> dict[str, Any]:
    """Totals, and shares with their intervals. Text has no tokens, so length is in characters."""
    found = [thinking_of(response, tags or FAMILIES[0]) for response in responses]
    counts = np.array([count_steps(thinking, keywords) for thinking, _ in found])
    steps, reflections, characters, reflecting = counts.T
    return {
        "traces": len(found),
        "traces_with_reflection": int(np.count_nonzero(reflections)),
        "traces_with_closing_tag": sum(closed for _, closed in found),
        **dict(zip(StepCounts._fields, counts.sum(0).tolist(), strict=True)),
        **intervals.part_of(reflections, steps).fields("reflection_share_of_steps"),
        **intervals.part_of(reflecting, characters).fields("reflection_share_of_thinking"),
    }
