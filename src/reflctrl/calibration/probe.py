"""The paper's probe: does the direction tell whether an answer will be right?"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import TooLittleData
from ..evaluation import intervals
from ..evaluation.arms import UNSTEERED
from ..evaluation.folder import FORMAT_VERSION, PROBE_SCORES, Key
from ..evaluation.study import Study, load_studies
from ..files import write_atomically
from ..steering.direction import Direction, Probe
from .regression import FOLDS, regress

PROBE_FILE = "probe.safetensors"


@dataclass(frozen=True)
class _Examples:
    keys: list[Key]
    correct: np.ndarray
    questions: np.ndarray  # numbered from 0
    features: dict[str, np.ndarray]
    balance: dict[str, Any]


def train_probe(direction: Direction, train: Path, test: Path, out: Path) -> None:
    """From two run folders with readings, write the scores and the direction with its probe."""
    (seen,), (unseen,) = load_studies([train]), load_studies([test])
    training, testing = _examples(seen, least=FOLDS), _examples(unseen, least=1)
    draws = intervals.resamples(count := testing.questions.max() + 1)[:, testing.questions]

    probes, predictions, scores, resampled = {}, {}, {}, {}
    for name, features in training.features.items():
        probes[name] = probe = _fit(features, training)
        logits = testing.features[name] @ probe.weights + probe.bias
        predictions[name] = logits.round(3).tolist()
        resampled[name] = (
            auroc(logits, testing.correct, draws),
            f1(logits > 0, testing.correct, draws),
        )
    resampled["always_correct"] = (
        np.full(len(draws), 0.5),
        f1(np.ones_like(testing.correct), testing.correct, draws),
    )
    resampled["difference"] = tuple(np.subtract(resampled["direction"], resampled["final_layer"]))
    for name, (areas, f1s) in resampled.items():
        scores[name] = intervals.resampled(areas, count).fields("auroc")
        scores[name] |= intervals.resampled(f1s, count).fields("f1")

    record = {
        "format_version": FORMAT_VERSION,
        "model": unseen.model,
        "train": training.balance,
        "test": testing.balance,
        "features": {name: each.shape[1] for name, each in training.features.items()},
        "scores": scores,
        "predictions": {
            "question": [key.question for key in testing.keys],
            "sample": [key.sample for key in testing.keys],
            "correct": testing.correct.tolist(),
            **predictions,
        },
    }
    replace(direction, probe=probes["direction"]).save(out / PROBE_FILE)
    write_atomically(out / PROBE_SCORES, json.dumps(record).encode())


def auroc(scores: np.ndarray, correct: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """In each resample at once; scikit-learn's would take a call for each."""
    wins = (np.sign(scores[correct, None] - scores[~correct]) + 1) / 2
    right, wrong = draws[:, correct].astype(float), draws[:, ~correct].astype(float)
    with np.errstate(invalid="ignore"):
        return (right @ wins * wrong).sum(1) / (right.sum(1) * wrong.sum(1))


def f1(predicted: np.ndarray, correct: np.ndarray, draws: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return 2 * (draws @ (predicted & correct)) / (draws @ predicted + draws @ correct)


def _examples(study: Study, least: int) -> _Examples:
    """A response that never closed its thinking has no reading, and is left out."""
    readings = {key: each for folder in study.folders for key, each in folder.readings().items()}
    results = {
        Key(question, UNSTEERED, sample): result
        for question, samples in sorted(study.results.get(UNSTEERED, {}).items())
        for sample, result in enumerate(samples)
    }
    keys = [key for key in results if key in readings]
    correct = np.array([results[key].correct for key in keys], bool)
    right, wrong = int(correct.sum()), int((~correct).sum())
    questions = np.unique([key.question for key in keys], return_inverse=True)[1]
    if min(len(set(questions[side])) for side in (correct, ~correct)) < least:
        raise TooLittleData(
            f"the probe needs {least} or more questions with right answers and with wrong ones, "
            f"but {study.data} gave {right} right, {wrong} wrong and {len(results) - len(keys)} "
            "that never ended their thinking; use more questions, or a higher --max-tokens"
        )
    features = {
        "direction": np.array([readings[key].cosines for key in keys], float),
        "final_layer": np.array([readings[key].state for key in keys], float),
        "length": np.log1p([[results[key].thinking_tokens] for key in keys]),
    }
    balance = {"data": study.data, "right": right, "wrong": wrong}
    return _Examples(
        keys, correct, questions, features, balance | {"left_out": len(results) - len(keys)}
    )


def _fit(features: np.ndarray, examples: _Examples) -> Probe:
    """Each kind of feature gets the penalty that suits it, so that the comparison is fair."""
    weights, bias = regress(features, examples.correct, examples.questions, np.logspace(-4, 1, 6))
    return Probe(tuple(weights.tolist()), bias)
