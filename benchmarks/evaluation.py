"""How the evaluation's own work grows with its input, on made-up data. Use an idle machine."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from commands import measure_all, watch

import reflctrl
from reflctrl.evaluation import paper
from reflctrl.evaluation.folder import Key, Manifest, Result, RunFolder

STEP = "So the second box holds 12 more than the first, which makes 40 in all. " * 4


def cost(*arguments: object) -> str:
    _, seconds, peak = watch(*map(str, arguments))
    return f"{seconds:.1f} s, {peak:.2f} GB"


def analyze() -> dict:
    results, line = {}, json.dumps({"response": f"{STEP}\n\n{STEP}\n\nWait. {STEP}\n\n" * 12})
    with tempfile.TemporaryDirectory() as folder:
        for count in (100, 1000, 10_000):
            with (path := Path(folder, "traces")).open("w") as file:
                file.writelines(f"{line}\n" for _ in range(count))
            results[f"`analyze`, {count:,} traces of 10 KB"] = cost("analyze", path)
    return results


def report() -> dict:
    """The last is the size of the paper's GSM8K experiment."""
    results, draws = {}, random.Random(0)
    controls = [f"strength:{s}" if s else "unsteered" for s in paper.STRENGTHS]
    settings = {
        "model": "m",
        "weights": "",
        "layers": 36,
        "precision": "int8",
        "keywords": ["wait"],
    }
    settings |= {"temperature": 0.6, "max_tokens": 8192}
    texts = {"prompt": STEP, "thinking": f"{STEP}\n\n" * 10, "answer": STEP}
    for count, samples in ((132, 1), (1319, 1), (1319, 10)):
        questions = {str(n): {"row": n, "gold": "1"} for n in range(count)}
        job = {"controls": controls, "samples": samples, "questions": list(questions)}
        keys = [Key(q, name, n) for q in questions for name in controls for n in range(samples)]
        with tempfile.TemporaryDirectory() as path, RunFolder(Path(path)).locked() as folder:
            data = {"name": "made-up", "size": count, "digest": ""}
            folder.save(Manifest(settings, data, questions, [job]))
            for key in keys:
                tokens = draws.randint(200, 1200)
                result = Result(draws.random() < 0.9, "1", tokens, tokens + 99, 9, 2, 0.3, False)
                folder.add(key, result, texts, None)
            results[f"`report`, {len(keys):,} responses"] = cost("report", path)
    return results


def grade(count: int = 300) -> dict:
    """Against math-verify called directly, with both warmed up."""
    from math_verify import parse, verify

    def peer(response: str, gold: str) -> bool:
        return verify(parse(f"${gold}$"), parse(response))

    results = {}
    kinds = {
        "numbers": ("{}.0", "{}"),
        "LaTeX": ("\\dfrac{{\\pi {}}}{{7}}", "\\frac{{{}\\pi}}{{7}}"),
    }
    for kind, forms in kinds.items():
        pairs = [[form.format(n) for form in forms] for n in range(2, count + 3)]
        (warm_up, *cases), rates = [(f"{STEP}$\\boxed{{{a}}}$", gold) for a, gold in pairs], []
        for check in (reflctrl.grade, peer):
            check(*warm_up)
            start = time.perf_counter()
            assert all(check(*case) for case in cases)
            rates.append(count / (time.perf_counter() - start))
        results[f"`grade`, {kind} a second"] = "{:,.0f}; math-verify alone {:,.0f}".format(*rates)
    return results


def evaluate() -> dict:
    """On a tiny random model, where anything that grows with the data would show."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import tiny

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save(folder, tiny.solver(), tiny.tokenizer(words=tiny.SOLVER_WORDS))
        rows = (json.dumps({"question": f"Why {n}?", "answer": 1}) for n in range(2000))
        (data := Path(folder, "questions")).write_text("\n".join(rows))
        for run, count in enumerate((20, 20, 200, 2000)):  # the first compiles the kernels
            options = "--baselines", "nowait", "--limit", count, "--out", f"{folder}/{run}"
            results[f"`eval`, 2 controls on {count:,} questions"] = cost(
                "eval", "--model", model, "--data", data, *options
            )
    return results


if __name__ == "__main__":
    measure_all(__doc__, analyze, report, grade, evaluate)
