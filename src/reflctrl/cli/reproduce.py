"""`reflctrl reproduce`"""

import sys
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Option

from ..evaluation import paper
from ..options import DEFAULT_MAX_BATCH, DEFAULT_MAX_TOKENS, DEFAULT_MODEL, Part, require_choice
from . import shared
from .report import report

_FIT_LIMITS = 32, 256


def reproduce(
    out: Annotated[Path, Option(help="The folder for the study.")],
    limit: Annotated[int | None, Option(min=1, help="Questions from each dataset.")] = None,
    samples: Annotated[
        int | None,
        Option(min=1, max=1024, help="Responses to each question. [default: 10; 1 with --limit]"),
    ] = None,
    parts: Annotated[str, Option(metavar="A,B", help="The experiments to run.")] = ",".join(
        get_args(Part)
    ),
    strengths: Annotated[str, Option(metavar="X,Y")] = ",".join(map(str, paper.STRENGTHS)),
    fit_limit: Annotated[
        int | None, Option(min=1, help="Questions to fit on. [default: --limit, within 32 to 256]")
    ] = None,
    data_dir: Annotated[
        Path | None, Option(help="A folder of the benchmarks' files, in place of the hub.")
    ] = None,
    model: shared.Model = DEFAULT_MODEL,
    direction: Annotated[
        Path | None, Option(help="A file from `reflctrl fit`. [default: fitted on GSM8K]")
    ] = None,
    allow_other_model: shared.AllowOtherModel = False,
    engine: shared.Engine = "local",
    device: shared.Device = None,
    precision: shared.Precision = "auto",
    max_batch: shared.MaxBatch = DEFAULT_MAX_BATCH,
    seed: shared.Seed = 0,
    temperature: shared.Temperature = None,
    max_tokens: shared.MaxTokens = DEFAULT_MAX_TOKENS,
    keywords: shared.Keywords = None,
    tags: shared.OwnTags = None,
) -> None:
    """Run the paper's study on any model. Run it again to resume, or to add to the folder."""
    from ..evaluation.arms import Arm
    from ..evaluation.report import check_replaceable

    chosen: Any = dict.fromkeys(shared.listed(parts) or [""])
    for part in chosen:
        require_choice("a part", part, Part)
    values = [Arm.named(f"strength:{text}").control.strength for text in shared.listed(strengths)]
    check_replaceable(out)

    from ..calibration.reproduce import Reproduction
    from .progress import show_progress

    least, most = _FIT_LIMITS
    study = Reproduction(
        out,
        list(chosen),
        values,
        limit,
        fit_limit or min(max(limit or most, least), most),
        samples or (1 if limit else paper.SAMPLES),
        max_tokens,
        seed,
        temperature,
        data_dir,
    )
    sizes = (f"{data.name} ({len(data.problems):,})" for data in study.datasets.values())
    print(f"Questions from {', '.join(sizes)}", file=sys.stderr)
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
    failures = study.run(reasoner, reasoner.direction if direction else None, show_progress)
    report([out])
    for failure in failures:
        print(f"warning: left out {failure}", file=sys.stderr)
