"""`reflctrl ask`"""

import json
import sys
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from ..options import DEFAULT_MAX_TOKENS, DEFAULT_MODEL, DEFAULT_STRENGTH, Site, Where, layer_range
from . import shared


def ask(
    question: Annotated[str, Argument(help="The question, or - to read it from standard input.")],
    strength: Annotated[
        float, Option(help="Below 0 the model reflects less, above 0 more.")
    ] = DEFAULT_STRENGTH,
    compare: Annotated[
        bool, Option("--compare", help="Show the unsteered model beside the steered one.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the response as JSON.")] = False,
    where: Annotated[Where, Option(help="Steer where a step begins, or at every token.")] = "step",
    layers: Annotated[
        str | None,
        Option(metavar="FIRST-LAST", help="Counted from 0. [default: all but six at each end]"),
    ] = None,
    site: Annotated[Site | None, Option(help="Steer only this sublayer. [default: both]")] = None,
    nowait: Annotated[
        bool, Option("--nowait", help="Ban words such as 'wait' and 'hmm' in the thinking.")
    ] = False,
    budget: Annotated[int | None, Option(help="End the thinking after this many tokens.")] = None,
    keywords: shared.Keywords = None,
    model: shared.Model = DEFAULT_MODEL,
    direction: shared.DirectionFile = None,
    allow_other_model: shared.AllowOtherModel = False,
    engine: shared.Engine = "local",
    device: shared.Device = None,
    precision: shared.Precision = "auto",
    draft: Annotated[
        bool, Option("--draft", help="On a CPU: the same response sooner, for 27% more memory.")
    ] = False,
    seed: Annotated[int | None, Option(help="Makes the response repeatable.")] = None,
    temperature: shared.Temperature = None,
    max_tokens: shared.MaxTokens = DEFAULT_MAX_TOKENS,
    tags: shared.OwnTags = None,
) -> None:
    """Ask a question, and watch the steered model think."""
    from ..steering.control import Control
    from . import display

    control = Control(strength, where, nowait=nowait, budget=budget)
    control = control.overridden(layers=layer_range(layers), sites=site)
    controls = {"unsteered": Control(), "steered": control} if compare else {"steered": control}
    question = sys.stdin.read() if question == "-" else question
    reasoner = shared.load(
        model,
        tags,
        direction=direction,
        allow_other_model=allow_other_model,
        engine=engine,
        device=device,
        precision=precision,
        keywords=keywords,
        draft=draft,
    )
    questions = [question] * len(controls)
    settings: dict[str, Any] = {
        "control": list(controls.values()),
        "max_tokens": max_tokens,
        "seed": seed,
        "temperature": temperature,
    }
    if as_json:
        responses = reasoner.generate(questions, **settings)
        named = dict(zip(controls, map(asdict, responses), strict=True))
        print(json.dumps(named if compare else named["steered"], indent=2))
    elif compare:
        titles = ["Unsteered", f"Steered, strength {strength:g}"]
        responses = display.side_by_side(
            reasoner.stream(questions, **settings), titles, reasoner.keywords
        )
    else:
        responses = [display.single(reasoner.stream(questions, **settings), reasoner.keywords)]
    if not responses[-1].thinking_tokens:
        print(f"warning: {model} answered without thinking", file=sys.stderr)
