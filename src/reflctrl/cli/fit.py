"""`reflctrl fit`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import ReflctrlError
from ..evaluation import datasets
from ..evaluation.hub import NAMES
from ..options import DEFAULT_MAX_TOKENS, DEFAULT_MODEL, ReadAt
from ..reasoning.steps import DEFAULT_KEYWORDS
from . import shared

_LOW_AGREEMENT = 0.5


def fit(
    out: Annotated[Path, Option(help="The direction file to write.")],
    data: Annotated[
        str | None, Option(help=f"Questions: a file, {NAMES}. [default: the built-in set]")
    ] = None,
    traces: Annotated[
        Path | None, Option(help="Questions with responses, to read instead of generating.")
    ] = None,
    limit: shared.Limit = None,
    read_at: Annotated[ReadAt, Option(help="The token that stands for a step.")] = "delimiter",
    keywords: shared.Keywords = None,
    force: shared.Force = False,
    model: shared.Model = DEFAULT_MODEL,
    engine: shared.Engine = "local",
    device: shared.Device = None,
    precision: shared.Precision = "auto",
    seed: Annotated[int, Option(help="Decides the sample and the traces.")] = 0,
    temperature: shared.Temperature = None,
    max_tokens: shared.MaxTokens = DEFAULT_MAX_TOKENS,
    tags: shared.OwnTags = None,
) -> None:
    """Fit a model's reflection direction. Run it again to resume after an interruption."""
    if data and traces:
        raise ReflctrlError("give --data or --traces, not both")
    shared.check_new_file(out, force)
    questions = given = None
    if traces:
        given = datasets.sample(datasets.read_traces(traces), limit, seed)
    else:
        questions = datasets.read_questions(data) if data else datasets.builtin_questions()
        questions = datasets.sample(questions, limit, seed)

    from ..calibration.fit import fit
    from .progress import show_progress

    reasoner = shared.load(
        model,
        tags,
        engine=engine,
        device=device,
        precision=precision,
        keywords=keywords or DEFAULT_KEYWORDS,
    )
    with show_progress(len(given or questions or ()), max_tokens) as on_progress:
        record = fit(
            reasoner,
            questions,
            traces=given,
            out=out,
            read_at=read_at,
            max_tokens=max_tokens,
            seed=seed,
            temperature=temperature,
            on_progress=on_progress,
        ).fit

    agreement = record["agreement"]
    print(f"Wrote {out}")
    print(f"Traces: {record['traces']} ({record['cut_off']} cut off while thinking)")
    print(f"Steps: {record['reflection_steps']} reflection steps, {record['other_steps']} others")
    if agreement is None:
        print("Agreement: unknown, as one half of the traces lacks a kind of step; use more traces")
    else:
        advice = "; that is low, so use more traces" if agreement < _LOW_AGREEMENT else ""
        print(f"Agreement: cosine {agreement:.2f} between two halves of the traces{advice}")
