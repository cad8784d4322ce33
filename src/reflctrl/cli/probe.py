"""`reflctrl probe`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import ReflctrlError
from ..evaluation.datasets import load_dataset
from ..evaluation.hub import NAMES
from ..evaluation.paper import token_limit
from ..options import DEFAULT_MAX_BATCH, DEFAULT_MAX_TOKENS, DEFAULT_MODEL
from . import shared
from .report import report


def probe(
    train: Annotated[str, Option(help=f"Questions with answers: a file, {NAMES}.")],
    test: Annotated[str, Option(help="Other questions, to score the probe on.")],
    out: Annotated[Path, Option(help="The folder for the responses, the scores and the probe.")],
    limit: shared.Limit = None,
    model: shared.Model = DEFAULT_MODEL,
    direction: shared.DirectionFile = None,
    allow_other_model: shared.AllowOtherModel = False,
    engine: shared.Engine = "local",
    device: shared.Device = None,
    precision: shared.Precision = "auto",
    max_batch: shared.MaxBatch = DEFAULT_MAX_BATCH,
    seed: shared.Seed = 0,
    temperature: shared.Temperature = None,
    max_tokens: shared.DataMaxTokens = None,
    keywords: shared.Keywords = None,
    tags: shared.OwnTags = None,
) -> None:
    """Train a probe that tells whether an answer is right. Run it again to resume."""
    from ..evaluation.report import check_replaceable

    check_replaceable(out)
    sets = {"train": load_dataset(train, "train"), "test": load_dataset(test)}
    problems = {name: data.sample(limit, seed) for name, data in sets.items()}
    if both := {p.id for p in problems["train"]} & {p.id for p in problems["test"]}:
        raise ReflctrlError(
            f"{len(both)} questions are in both --train and --test, which would flatter the probe"
        )

    reasoner = shared.load(
        model,
        tags,
        direction=direction,
        allow_other_model=allow_other_model,
        engine=engine,
        device=device,
        precision=precision,
        keywords=keywords,
        max_batch=max_batch,
    )
    from ..calibration.probe import PROBE_FILE, train_probe
    from ..evaluation.arms import Arm
    from ..evaluation.run import Plan, evaluate
    from .progress import show_progress

    plans = []
    for name, data in sets.items():
        most = max_tokens or token_limit(data.name, DEFAULT_MAX_TOKENS)
        plans.append(
            Plan(out / name, data, problems[name], [Arm()], 1, most, seed, temperature, read=True)
        )
    evaluate(reasoner, plans, show_progress)
    assert reasoner.direction  # or `evaluate` would have refused
    train_probe(reasoner.direction, out / "train", out / "test", out)
    report([out])
    print(
        f"For a confidence in each response, pass --direction {out / PROBE_FILE}", file=sys.stderr
    )
