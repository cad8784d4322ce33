"""`reflctrl eval`"""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import ReflctrlError
from ..evaluation.datasets import load_dataset
from ..evaluation.hub import NAMES
from ..options import DEFAULT_MAX_BATCH, DEFAULT_MAX_TOKENS, DEFAULT_MODEL, DEFAULT_STRENGTH
from . import shared
from .report import report


def evaluate(
    data: Annotated[str, Option(help=f"Questions with answers: a file, {NAMES}.")],
    out: Annotated[Path, Option(help="The run folder.")],
    strengths: Annotated[
        str | None,
        Option(metavar="X,Y", help=f"[default: {DEFAULT_STRENGTH}, if nothing else is asked for]"),
    ] = None,
    efforts: Annotated[
        str | None, Option(metavar="low,medium", help="Levels from `reflctrl tune`.")
    ] = None,
    baselines: Annotated[
        str | None,
        Option(
            metavar="A,B", help="Of nowait, all-token:X, sentence:X, budget:N, concise, no-think."
        ),
    ] = None,
    layers: Annotated[
        str | None, Option(metavar="6-29,0-35", help="Try each strength on each of these ranges.")
    ] = None,
    sites: Annotated[
        str | None, Option(metavar="both,attn,mlp", help="Try each strength at each of these.")
    ] = None,
    limit: shared.Limit = None,
    samples: Annotated[int, Option(min=1, max=1024, help="Responses to each question.")] = 1,
    shard: Annotated[str, Option(metavar="I/N", help="Run the Ith of N parts, from 1.")] = "1/1",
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
    """Measure accuracy against tokens. Run it again to resume, or to add to the folder."""
    from ..evaluation.arms import arms_of
    from ..evaluation.folder import RunFolder
    from ..evaluation.paper import token_limit

    if strengths is None and efforts is None and baselines is None:
        strengths = str(DEFAULT_STRENGTH)
    names = [f"strength:{value}" for value in shared.listed(strengths)] + shared.listed(baselines)
    names += [f"effort:{level}" for level in shared.listed(efforts)]
    arms = arms_of(names, shared.listed(layers), shared.listed(sites))
    if (layers or sites) and not any(arm.control.strength for arm in arms):
        raise ReflctrlError("--layers and --sites need something to steer; add --strengths")
    RunFolder(out).check_ours()
    dataset = load_dataset(data)
    if not (problems := dataset.sample(limit, seed, _shard(shard))):
        raise ReflctrlError(f"shard {shard} has no questions; use fewer shards")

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
    from ..evaluation.run import Plan, evaluate
    from .progress import show_progress

    max_tokens = max_tokens or token_limit(dataset.name, DEFAULT_MAX_TOKENS)
    plan = Plan(out, dataset, problems, arms, samples, max_tokens, seed, temperature)
    evaluate(reasoner, [plan], show_progress)
    report([out])


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ReflctrlError(f"--shard takes I/N with I from 1 to N, not {text!r}")
    return int(found[1]), int(found[2])
