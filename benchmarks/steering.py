"""What steering does to reflection, length and accuracy on GSM8K.

Each response is appended to the results file as it finishes, so running again resumes, and on a
complete file only prints the table. Use a new file for other settings.
"""

import argparse
import json
import re
import sys
import time
from pathlib import Path

import numpy as np
from records import append, read

import reflctrl
from reflctrl.calibration.fit import PROMPT_DATE
from reflctrl.evaluation.datasets import sample, with_instruction

STRENGTHS = (0.0, -0.48, 0.48)
MEASURES = ("reflection_steps", "thinking_tokens", "total_tokens", "correct", "cut_off")


def boxed_number(answer: str) -> float | None:
    """Enough for GSM8K, where every answer is a number."""
    _, box, rest = answer.rpartition("\\boxed{")
    number = re.search(r"-?\d+(?:\.\d+)?", re.sub(r"\{,\}|,|\\!", "", rest))
    return float(number[0]) if box and number else None


def run(options: argparse.Namespace, done: set[tuple[int, float]]) -> None:
    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    numbers = sample(list(range(len(rows))), options.limit, seed=0)
    todo = [(n, strength) for n in numbers for strength in STRENGTHS if (n, strength) not in done]
    if not todo:
        return
    reasoner = reflctrl.load(precision=options.precision, max_batch=192)
    stream = reasoner.stream(
        [with_instruction(rows[number]["question"]) for number, _ in todo],
        [strength for _, strength in todo],
        max_tokens=options.max_tokens,
        seed=0,
        date=PROMPT_DATE,
    )
    lengths, logged = [0] * len(todo), time.monotonic()
    for index, response in stream:
        number, strength = todo[index]
        lengths[index] = response.thinking_tokens + response.answer_tokens
        if time.monotonic() - logged > 60:
            logged = time.monotonic()
            print(f"{sum(lengths):,} tokens, longest response {max(lengths):,}", file=sys.stderr)
        if response.finish_reason:
            gold = float(rows[number]["answer"].rpartition("####")[2].replace(",", ""))
            given = boxed_number(response.answer)
            result = {
                "row": number,
                "strength": strength,
                "steps": response.steps,
                "reflection_steps": response.reflection_steps,
                "thinking_tokens": response.thinking_tokens,
                "total_tokens": lengths[index],
                "answer": given,
                "correct": given == gold,
                "cut_off": response.finish_reason == "length",
            }
            append(options.results, result)


def report(results: list[dict]) -> None:
    """Means, and changes from the unsteered run with 95% intervals by paired bootstrap."""
    by_key = {(result["row"], result["strength"]): result for result in results}
    rows = sorted({row for row, _ in by_key if all((row, s) in by_key for s in STRENGTHS)})
    resamples = np.random.default_rng(0).integers(len(rows), size=(10_000, len(rows)))
    print(f"| {len(rows)} questions | " + " | ".join(f"{s:+g}" for s in STRENGTHS) + " |")
    print("|---" * (1 + len(STRENGTHS)) + "|")
    for measure in MEASURES:
        plain, *others = (np.array([by_key[r, s][measure] for r in rows], float) for s in STRENGTHS)
        is_share = measure in ("correct", "cut_off")
        cells = [f"{plain.sum():.0f}" if is_share else f"{plain.mean():.1f}"]
        for values in others:
            # Row 0 is the sample itself.
            picks = np.vstack([np.arange(len(rows)), resamples])
            changes = (
                100 * (values - plain)[picks].mean(1) / (1 if is_share else plain[picks].mean(1))
            )
            low, high = np.percentile(changes[1:], [2.5, 97.5])
            level = f"{values.sum():.0f}" if is_share else f"{values.mean():.1f}"
            unit = " points" if is_share else "%"
            cells.append(f"{level}: {changes[0]:+z.0f}{unit} [{low:+z.0f}, {high:+z.0f}]")
        print(f"| {measure.replace('_', ' ')} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--data", type=Path, help="GSM8K as JSON lines; without it, only report")
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=2048)
    parser.add_argument("--precision", default="int8")
    options = parser.parse_args()
    if options.data:
        run(options, {(result["row"], result["strength"]) for result in read(options.results)})
    report(read(options.results))
