"""The report's tables, as plain text that any medium can lay out."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from .. import paper
from ..arms import UNSTEERED, main_curve, variant_of
from ..intervals import Estimate
from ..study import Study
from ..summary import SHARES, Summary, on_shared_questions

Line = tuple[str, dict[float, str]]  # whose results, and a cell for each strength

_COLUMNS = {
    "accuracy": ("Accuracy", ".1%"),
    "thinking_tokens": ("Thinking tokens", ",.0f"),
    "total_tokens": ("All tokens", ",.0f"),
    "reflection_steps": ("Reflection steps", ".1f"),
    "cut_off": ("Cut off", ".1%"),
    "unanswered": ("Unanswered", ".1%"),
    "median_thinking_tokens": ("Median thinking", ",.0f"),
    "median_total_tokens": ("Median of all", ",.0f"),
    "reflection_share": ("Reflection's share", ".0%"),
}
_BRIEF_COLUMNS, _BRIEF_CHANGES = 6, 3


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]  # a cell may have several lines
    note: str

    def markdown(self) -> str:
        def escaped(text: str) -> str:
            return re.sub(r"[\\|<*`(]", r"\\\g<0>", text).replace("\n", "<br>")

        lines = [self.header, ["---"] * len(self.header), *self.rows]
        body = "".join(f"| {' | '.join(map(escaped, line))} |\n" for line in lines)
        return f"## {escaped(self.title)}\n\n{body}\n{escaped(self.note)}\n"


def controls(study: Study, summaries: list[Summary], brief: bool) -> Table:
    names = list(_COLUMNS)[: _BRIEF_COLUMNS if brief else None]
    rows = []
    for summary in summaries:
        size = f"{summary.questions:,}"
        if summary.responses != summary.questions:
            size += f"\n{summary.responses:,} responses"
        if 0 < summary.paired < summary.questions:
            size += f"\n{summary.paired:,} paired"
        cells = [
            _cell(summary, name, not brief, not brief or index < _BRIEF_CHANGES)
            for index, name in enumerate(names)
        ]
        rows.append([summary.control, size, *cells])

    settings, reference = (
        study.manifest.settings,
        summaries[0].reference if summaries else UNSTEERED,
    )
    note = (
        f"Questions from a set of {study.manifest.data['size']:,}; {settings['precision']}, "
        f"temperature {settings['temperature']:g}, at most {settings['max_tokens']:,} tokens. "
    )
    if any(summary.changes for summary in summaries):
        note += (
            f"Second lines are changes from {reference} on the same questions, with shares in "
            "points. A star marks a change whose interval excludes 0. "
        )
    note += "Intervals are 95%."
    if study.unfinished:
        note += (
            f" UNFINISHED: {study.unfinished:,} responses are missing, or left out because short "
            "ones finish first."
        )
    header = ["Control", "Questions", *(_COLUMNS[name][0] for name in names)]
    return Table(f"{study.model} on {study.data}", header, rows, note)


def strengths(studies: list[Study], brief: bool) -> list[Table]:
    """The paper's Tables 2 and 3. When brief, only where it has published figures to add."""
    titles = "Table 2. Accuracy and thinking tokens by strength", "Table 3. The same on MMLU"
    lines: dict[str, list[Line]] = defaultdict(list)
    for study in studies:
        if (study.data in paper.STEERING or not brief) and (line := _by_strength(study)):
            lines[study.data].append(line)
    found = []
    for is_mmlu, title in enumerate(titles):
        own = [
            (data, *line)
            for data in lines
            if data.startswith("mmlu") == is_mmlu
            for line in lines[data] + _published(data)
        ]
        columns = sorted({strength for *_, cells in own for strength in cells})
        if rows := [[data, who, *(cells.get(s, "") for s in columns)] for data, who, cells in own]:
            note = "Accuracy above mean thinking tokens, with 95% intervals."
            found.append(Table(title, ["Data", "Model", *map("{:g}".format, columns)], rows, note))
    return found


def probe(record: dict[str, Any]) -> Table:
    """The paper's Table 1."""
    sizes = record["features"]
    labels = {
        "direction": f"reflection direction ({sizes['direction']})",
        "final_layer": f"final layer ({sizes['final_layer']:,})",
        "difference": "direction minus final layer",
        "length": "thinking length (1)",
        "always_correct": "none: always says right",
    }
    rows = []
    for name, label in labels.items():
        scores = [Estimate.of(record["scores"][name], score) for score in ("auroc", "f1")]
        is_change = name == "difference"
        cells = (_change(score, "+.3f") if is_change else score.text(".3f") for score in scores)
        rows.append([record["model"], label, *cells])
    for model, figures in zip(paper.MODELS, paper.PROBE, strict=True):
        for label, pair in (("reflection direction", figures[2:]), ("final layer", figures[:2])):
            rows.append([f"{model} (published)", label, *map("{:.3f}".format, pair)])
    trained, tested = (
        "{data} ({right:,} right, {wrong:,} wrong; {left_out:,} left out with no end to their "
        "thinking)".format(**record[name])
        for name in ("train", "test")
    )
    note = f"Trained on {trained}, and tested on {tested}. Intervals are 95%."
    title = "Table 1. Predicting whether the answer is right"
    return Table(title, ["Model", "Features", "AUROC", "F1"], rows, note)


def _cell(summary: Summary, name: str, with_interval: bool, with_change: bool) -> str:
    level, change = summary.levels[name], summary.changes.get(name)
    text = (level if with_interval else Estimate(level.value)).text(_COLUMNS[name][1])
    if change and with_change:
        moved = _change(change, "+z.1%" if name in SHARES else "+z.0%")
        text += "\n" + (moved.replace("%", "") if name in SHARES else moved)
    return text


def _change(change: Estimate, form: str) -> str:
    return change.text(form) + "*" * (change.verdict != "unclear")


def _by_strength(study: Study) -> Line | None:
    curve = main_curve(study.arms)
    if len(curve) < 2 or not (points := on_shared_questions(study, curve)):
        return None
    names = "accuracy", "thinking_tokens"
    cells = {
        arm.control.strength: "\n".join(levels[name].text(_COLUMNS[name][1]) for name in names)
        for arm, levels in points.items()
    }
    count = len(study.shared_questions(arm.name for arm in curve))
    return f"{study.model}{variant_of(curve)}\n({count:,} questions)", cells


def _published(data: str) -> list[Line]:
    lines = []
    for model, figures in zip(paper.MODELS, paper.STEERING.get(data, ()), strict=False):
        cells = dict(zip(paper.STRENGTHS, map("{}%\n{:,}".format, *figures), strict=True))
        lines.append((f"{model}\n(published)", cells))
    return lines
