"""The report as one HTML page that needs no other file."""

import secrets
from base64 import b64encode
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...reasoning.steps import Keywords, split_steps
from ..folder import Key
from ..study import Study
from .figures import Drawing
from .tables import Table

_TRACE_CHARACTERS = 20_000_000  # in the whole page, which a browser must still open quickly
_PER_TOKEN = 4


def render(
    sections: list[tuple[Table, list[Drawing]]], paper: list[Table], studies: list[Study]
) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        undefined=StrictUndefined,
    )
    environment.filters["base64"] = lambda text: b64encode(text.encode()).decode()
    traces = [_traces(study, _TRACE_CHARACTERS // len(studies)) for study in studies]
    return environment.get_template("page.html").render(
        sections=sections,
        paper=paper,
        traces=[each for each in traces if each["questions"]],
        nonce=secrets.token_hex(16),
    )


def _traces(study: Study, room: int) -> dict[str, Any]:
    """The first sample of each control, for as many questions as there is room for."""
    chosen: dict[str, dict[str, Any]] = {}
    for question, facts in study.manifest.questions.items():
        results = [each[question][0] for each in study.results.values() if question in each]
        room -= sum(result.total_tokens for result in results) * _PER_TOKEN
        if room < 0 and chosen:
            break
        chosen[question] = facts | {"responses": {}}
    keywords = Keywords(study.manifest.settings["keywords"])
    for folder in study.folders:
        for key, texts in folder.traces():
            if key.question in chosen and not key.sample and (result := _result(study, key)):
                entry = chosen[key.question]
                if key.control != "concise" or "prompt" not in entry:
                    entry["prompt"] = texts["prompt"]
                steps = [(s, keywords.is_reflection(s)) for s in split_steps(texts["thinking"])]
                entry["responses"][key.control] = result | {
                    "thinking": steps,
                    "answer": texts["answer"],
                }
    return {
        "title": f"{study.model} on {study.data}",
        "controls": list(study.results),
        "total": len(study.manifest.questions),
        "questions": [entry for entry in chosen.values() if entry["responses"]],
    }


def _result(study: Study, key: Key) -> dict[str, Any] | None:
    results = study.results.get(key.control, {}).get(key.question)
    return vars(results[0]) if results else None
