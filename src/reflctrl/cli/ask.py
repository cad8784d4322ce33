"""`reflctrl ask`"""

import json
import sys
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from ..errors import ReflctrlError
from ..options import (
    DEFAULT_EFFORT,
    DEFAULT_MAX_TOKENS,
    DEFAULT_MODEL,
    DEFAULT_STRENGTH,
    Effort,
    Site,
    Where,
    layer_range,
)
from . import shared


def ask(
    question: Annotated[str, Argument(help="The question, or - to read it from standard input.")],
    effort: Annotated[
        Effort | None, Option(help=f"[default: {DEFAULT_EFFORT}, if the direction is tuned]")
    ] = None,
    strength: Annotated[
        float | None,
        Option(
            help=f"Below 0 the model reflects less, above 0 more. [default: {DEFAULT_STRENGTH}]"
        ),
    ] = None,
    compare: Annotated[
        bool, Option("--compare", help="Show the unsteered model beside the steered one.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the response as JSON.")] = False,
    where: Annotated[Where | None, Option(help="Steer at each of these. [default: step]")] = None,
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
    from ..steering.efforts import default_effort
    from . import display

    steering = {"strength": strength, "where": where, "layers": layer_range(layers), "sites": site}
    limits = {"nowait": nowait or None, "budget": budget}
    by_hand = any(value is not None for value in steering.values())
    if effort and by_hand:
        raise ReflctrlError("--effort sets --strength, --where, --layers and --site; give no other")
    control = Control(DEFAULT_STRENGTH).overridden(**steering, **limits)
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
    if not (effort or by_hand or nowait or budget is not None):
        effort = default_effort(reasoner.direction)
    if effort:
        control = reasoner.control_for(effort).overridden(**limits)
    controls = {"unsteered": Control(), "steered": control} if compare else {"steered": control}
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
        setting = f"effort {effort}" if effort else f"strength {control.strength:g}"
        titles = ["Unsteered", f"Steered, {setting}"]
        responses = display.side_by_side(
            reasoner.stream(questions, **settings), titles, reasoner.keywords
        )
    else:
        responses = [display.single(reasoner.stream(questions, **settings), reasoner.keywords)]
    if control.think and not responses[-1].thinking_tokens:
        print(f"warning: {model} answered without thinking", file=sys.stderr)
