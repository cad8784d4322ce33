"""`reflctrl analyze`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..evaluation.datasets import read_responses
from ..reasoning.steps import DEFAULT_KEYWORDS, Keywords
from ..reasoning.tags import Tags
from . import shared


def analyze(
    traces: Annotated[Path, Argument(help="A file of responses, or of their thinking.")],
    as_json: Annotated[bool, Option("--json", help="Print the counts as JSON.")] = False,
    keywords: shared.Keywords = None,
    tags: shared.OwnTags = None,
) -> None:
    """Count the steps and reflections in a file of traces. No model is loaded."""
    from ..evaluation.analysis import analyze
    from ..evaluation.intervals import Estimate

    words, own_tags = Keywords(keywords or DEFAULT_KEYWORDS), Tags(*tags) if tags else None
    found = analyze(read_responses(traces), words, own_tags)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    count = found["traces"]
    print(
        f"Traces: {count:,} ({found['traces_with_reflection']:,} with reflection, "
        f"{found['traces_with_closing_tag']:,} with a closing tag)"
    )
    for label, name in (("Steps", "steps"), ("Reflection steps", "reflection_steps")):
        print(f"{label}: {found[name]:,} ({found[name] / count:.1f} a trace)")
    for label, whole in (("the steps", "steps"), ("the thinking's characters", "thinking")):
        share = Estimate.of(found, f"reflection_share_of_{whole}")
        print(f"Their share of {label}: {share.text('.1%')}")
