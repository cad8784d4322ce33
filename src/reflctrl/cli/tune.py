"""`reflctrl tune`"""

import sys
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..evaluation import datasets
from ..evaluation.hub import NAMES, benchmark_name
from ..options import DEFAULT_ACCURACY_DROP, DEFAULT_MAX_BATCH, DEFAULT_MAX_TOKENS, DEFAULT_MODEL
from . import shared

if TYPE_CHECKING:
    from ..evaluation.report.tables import Table
    from ..steering.direction import Direction


def tune(
    out: Annotated[Path, Option(help="The direction file to write.")],
    data: Annotated[
        list[str] | None,
        Option(
            help=f"Questions, with or without answers: a file, {NAMES}. Repeat it to mix several. "
            "[default: the built-in set]"
        ),
    ] = None,
    max_accuracy_drop: Annotated[
        float, Option(min=0, max=100, metavar="POINTS", help="The most that `low` may lose.")
    ] = DEFAULT_ACCURACY_DROP,
    limit: Annotated[int, Option(min=1, help="The most questions to use.")] = 512,
    force: shared.Force = False,
    model: shared.Model = DEFAULT_MODEL,
    direction: Annotated[
        Path | None, Option(help="A file to start from. [default: the bundled one, or a new fit]")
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
    """Give a model levels of effort, measured on held-out questions. Run it again to resume."""
    shared.check_new_file(out, force)
    sets = [
        datasets.load_dataset(name, "train", need_answers=False).problems for name in data or ()
    ]
    sets = sets or [datasets.problems_of(datasets.builtin_questions())]
    # Four from each set in turn, because the stages take turns at every four.
    fours = ([*zip_longest(*[iter(datasets.sample(own, limit, seed))] * 4)] for own in sets)
    problems = [*filter(None, chain(*chain(*zip_longest(*fours, fillvalue=()))))][:limit]

    from ..calibration.tuning.tune import Tuning, split, work_folder
    from . import display
    from .progress import show_progress

    for name in data or ():
        if benchmark_name(name, "train") not in (None, "gsm8k:train"):
            _announce(f"warning: {name} has only test questions, so measure the result on others")
    split(problems)  # too few should fail before the model loads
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
    tuning = Tuning(reasoner, out, max_tokens, seed, temperature, show_progress, _announce)
    display.table(_table(tuning.run(problems, max_accuracy_drop)))
    print(f"Wrote {out}")
    print(f"{work_folder(out)} lets another run reuse this work; delete it when you are content")


def _announce(stage: str) -> None:
    print(stage, file=sys.stderr)


def _table(direction: "Direction") -> "Table":
    from ..evaluation.intervals import Estimate
    from ..evaluation.report.tables import Table

    record, efforts = direction.tuning, direction.efforts
    rows = []
    for point in record["curve"]:
        names = [name for name, own in efforts.items() if own.exit_above == point["exit_above"]]
        thinking, total, accuracy = (
            Estimate.of(point, f"{name}_change")
            for name in ("thinking_tokens", "total_tokens", "accuracy")
        )
        cells = thinking.text("+z.0%"), total.text("+z.0%"), accuracy.text("+z.1%").replace("%", "")
        rows.append([", ".join(names), f"{point['exit_above']:g}", *cells])
    note = " ".join(["Changes from the unsteered model, with 95% intervals.", *_caveats(direction)])
    header = ["Effort", "Exit above", "Thinking tokens", "All tokens", "Accuracy, in points"]
    return Table(f"{record['held_out_questions']} held-out questions", header, rows, note)


def _caveats(direction: "Direction") -> Iterator[str]:
    record, low = direction.tuning, direction.efforts["low"]
    allowed = f"the allowed loss of {record['max_accuracy_drop']:g}"
    least = -record["max_accuracy_drop"] / 100
    ends = {point["exit_above"]: point["accuracy_change_interval"] for point in record["curve"]}
    unknown = record["held_out_questions"] - record["with_answers"]
    if low.exit_above is None:
        yield f"No setting saved tokens within {allowed}, so low and medium only end loops."
        if any(high >= least for _, high in ends.values()):
            yield "The sample is too small to tell that none would: use more questions."
    elif (worst := ends[low.exit_above][0]) < least:
        yield f"The sample is too small to tell that low is within {allowed}:"
        yield f"it may lose {-100 * worst:.1f}."
    elif not unknown:
        yield f"The interval keeps low within {allowed}."
    if low.gated and low == direction.efforts["medium"]:
        yield "Only one setting was within it, so medium is the same as low."
    if unknown:
        yield f"For {unknown} questions, a second unsteered sample stands in for the answer,"
        yield "which understates a loss on hard ones."
    yield "These questions chose the levels; `reflctrl eval` tests them, and xhigh, on others."
