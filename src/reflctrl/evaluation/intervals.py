"""Estimates with 95% intervals. The unit is the question: its samples are not independent.

Arrays hold one value a question, and paired arrays the same questions in the same order.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, stdtrit

RESAMPLES = 2000
_LEAST_TO_COMPARE = 6  # questions; fewer all move one way by chance more than 5% of the time
_LEAST_TO_RESAMPLE = 10  # questions; resamples of fewer cannot reach far enough


class Estimate(NamedTuple):
    """`value` is None where it is undefined, and `interval` where the data cannot bound it."""

    value: float | None
    interval: tuple[float, float] | None = None

    @property
    def verdict(self) -> str:
        """Of a change."""
        low, high = self.interval or (0, 0)
        return "higher" if low > 0 else "lower" if high < 0 else "unclear"

    @classmethod
    def of(cls, fields: dict[str, Any], name: str) -> "Estimate":
        return cls(fields[name], fields[f"{name}_interval"])

    def text(self, form: str) -> str:
        if self.value is None:
            return "undefined"
        ends = ", ".join(format(end, form).rstrip("%") for end in self.interval or ())
        return format(self.value, form) + f" [{ends}]" * bool(ends)

    def fields(self, name: str) -> dict[str, Any]:
        return {name: self.value, f"{name}_interval": self.interval}


def mean(values: np.ndarray) -> Estimate:
    """Of counts. Student's interval, on a log scale because they are skewed."""
    centre = float(values.mean())
    if len(values) < 2:
        return Estimate(centre)
    stretch = math.exp(_margin(values) / centre) if centre else 1
    return Estimate(centre, (centre / stretch, centre * stretch))


def share(values: np.ndarray, responses: int) -> Estimate:
    """Wilson's interval, for as many independent responses as would vary this much."""
    p, z = float(values.mean()), 1.959964
    n = len(values) * _worth(values, responses / len(values))
    centre, scale = p + z * z / (2 * n), 1 + z * z / n
    margin = z * math.sqrt(p * (1 - p) / n + (z / (2 * n)) ** 2)
    return Estimate(p, (max((centre - margin) / scale, 0), min((centre + margin) / scale, 1)))


def share_change(values: np.ndarray, reference: np.ndarray, samples: float) -> Estimate:
    """Their difference. Student's interval, with Bonett and Price's one extra flip each way.

    Without those, a few questions that all agree would seem to prove that nothing changed.
    """
    differences = values - reference
    flip = 1 / min(_worth(side, samples) for side in (values, reference))
    padded = np.append(differences, [flip, -flip])
    low, high = (float(padded.mean() + sign * _margin(padded)) for sign in (-1, 1))
    return Estimate(float(differences.mean()), (max(low, -1), min(high, 1)))


def ratio(above: np.ndarray, below: np.ndarray) -> Estimate:
    """Of their means, with Fieller's interval, which excludes 1 just when a paired t-test would."""
    a, b, count = float(above.mean()), float(below.mean()), len(above)
    if not b or count < 2:
        return Estimate(a / b if b else None)
    (aa, ab), (_, bb) = np.cov(above, below) * _t(count) ** 2 / count
    if (curve := b * b - bb) <= 0:
        return Estimate(a / b)
    middle = a * b - ab
    reach = math.sqrt(max(middle * middle - curve * (a * a - aa), 0))
    # Rounding must not move the interval off the estimate, or equal runs would differ.
    low, high = float((middle - reach) / curve), float((middle + reach) / curve)
    return Estimate(a / b, (min(max(low, 0), a / b), max(high, a / b)))


def part_of(part: np.ndarray, whole: np.ndarray) -> Estimate:
    value, interval = ratio(part, whole)
    return Estimate(value, interval and (interval[0], min(interval[1], 1)))


def mean_change(values: np.ndarray, reference: np.ndarray) -> Estimate:
    """As a fraction of the reference."""
    value, interval = ratio(values, reference)
    interval = interval if len(values) >= _LEAST_TO_COMPARE else None
    return Estimate(
        None if value is None else value - 1, interval and (interval[0] - 1, interval[1] - 1)
    )


@lru_cache(maxsize=1)
def resamples(questions: int) -> np.ndarray:
    """How often each `[resample, question]` is drawn. Row 0 is the sample itself.

    They depend only on the number of questions, so two controls' are paired.
    """
    draws = np.random.default_rng(0).integers(questions, size=(RESAMPLES + 1, questions))
    draws[0] = np.arange(questions)
    draws += np.arange(RESAMPLES + 1)[:, None] * questions
    return np.bincount(draws.ravel(), minlength=draws.size).astype(np.int32).reshape(draws.shape)


def resampled(values: np.ndarray, questions: int) -> Estimate:
    """From a statistic of each of `resamples`, with percentiles widened as Student's are."""
    value, rest = values[0], values[1:][np.isfinite(values[1:])]
    if not np.isfinite(value):
        return Estimate(None)
    if questions < _LEAST_TO_RESAMPLE or len(rest) < 0.975 * RESAMPLES:
        return Estimate(float(value))
    tail = ndtr(-_t(questions) * math.sqrt(questions / (questions - 1)))
    low, high = np.quantile(rest, [tail, 1 - tail]).tolist()
    return Estimate(float(value), (low, high))


@lru_cache(maxsize=8)  # each control is compared with the same reference
def medians(samples: tuple[tuple[float, ...], ...]) -> np.ndarray:
    """The median of all the questions' samples, in each of `resamples`."""
    values = np.concatenate(samples)
    owners = np.repeat(np.arange(len(samples)), [len(each) for each in samples])
    order = values.argsort()
    reached = resamples(len(samples))[:, owners[order]].cumsum(1, dtype=np.int32)
    half = reached[:, -1:] / 2
    return (values[order[(reached < half).sum(1)]] + values[order[(reached <= half).sum(1)]]) / 2


def _worth(shares: np.ndarray, samples: float) -> float:
    """The independent responses that a question's samples amount to. One, if they always agree."""
    p, variance = float(shares.mean()), float(shares.var())
    return min(p * (1 - p) / variance, samples) if variance > 1e-12 else 1


def _t(count: int) -> float:
    return float(stdtrit(count - 1, 0.975))


def _margin(values: np.ndarray) -> float:
    return _t(len(values)) * float(values.std(ddof=1)) / math.sqrt(len(values))
