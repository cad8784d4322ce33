"""What reflctrl's own features cost, in time and memory, on a CPU. Use an idle machine.

Results are appended to the file, and a measure that is there already is not taken again.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from commands import measure_all, watch
from records import spread

import reflctrl
from reflctrl import Control
from reflctrl.calibration.tuning.levels import CANDIDATES
from reflctrl.calibration.tuning.settling import blank_gate
from reflctrl.engine.local.batch import Batch
from reflctrl.engine.local.cpu.linear import PackedWeights
from reflctrl.engine.local.sampler import choose_tokens
from reflctrl.engine.local.sequence import Chunk, Sequence
from reflctrl.evaluation.datasets import builtin_questions, sample

QUESTION = "A shirt costs 20 euros after a 20% discount. What did it cost before?"
ENDS = {".\n\n": 1 / 70, ".": 1 / 18}  # as shares of the thinking in SmolLM3's traces on GSM8K


def overheads(batch_size: int = 32, pairs: int = 300) -> dict:
    """Percent added to an int8 decode step, with every request at a different strength.

    A step's time varies by far more than 1%. So whole steps are timed once, and what each
    feature adds is timed in many pairs of steps whose matrix products are left out.
    """
    reasoner = reflctrl.load(precision="int8")
    engine, chat, draws = reasoner.engine, reasoner.chat, random.Random(0)
    direction = reasoner.direction  # the cost does not depend on the values
    gate = blank_gate(*engine.shape)
    reasoner.use(replace(direction, sentence=direction.vectors, gate=gate))
    (plain,) = reasoner.requests(QUESTION, temperature=0)
    opening, (word,), *ends = map(chat.encode, ("<think>\nSo", " so", *ENDS))
    kinds = {
        "plain": lambda n: plain,
        "steering": lambda n: replace(plain, control=Control(-0.48 - n / 100)),
        "capturing": lambda n: replace(plain, capture="sentence-end"),
        "the gate, with its steering and exits": lambda n: replace(plain, control=CANDIDATES[0]),
    }

    @torch.inference_mode()
    def step(kind: str, tokens: list[int]) -> float:
        chunks = []
        for n, token in enumerate(tokens):
            request = replace(kinds[kind](n), replay=[*opening, token])
            sequence = Sequence(request, print, engine.rule, sys.maxsize)
            sequence.blocks = list(range(12 * n, 12 * n + 12))
            chunks.append(Chunk(sequence, len(sequence.tokens) - 1, [token]))
        start = time.perf_counter()
        batch = Batch.of(chunks, engine.rule, engine._sites.depth)
        batch.hand_out(output := engine._runner.forward(chunks, batch), chunks)
        choose_tokens(chunks, output.logits)
        return time.perf_counter() - start

    whole = statistics.median(step("plain", [word] * batch_size) for _ in range(9))
    outputs: dict[int, np.ndarray] = {}
    multiply = PackedWeights.multiply

    def remembered(weights: PackedWeights, rows: np.ndarray) -> np.ndarray:
        if id(weights) not in outputs:
            outputs[id(weights)] = np.zeros_like(multiply(weights, rows))
        return outputs[id(weights)]

    PackedWeights.multiply = remembered
    step("plain", [word] * batch_size)  # which computes what is remembered
    added: dict[str, list[float]] = {kind: [] for kind in kinds if kind != "plain"}
    for _ in range(pairs):
        shares = [*ENDS.values(), 1 - sum(ENDS.values())]
        tokens = draws.choices([*(end for (end,) in ends), word], shares, k=batch_size)
        times = {kind: step(kind, tokens) for kind in draws.sample(list(kinds), len(kinds))}
        for kind, values in added.items():
            values.append(100 * (times[kind] - times["plain"]) / whole)
    PackedWeights.multiply = multiply
    results = {}
    for kind, values in added.items():
        mean, error = statistics.mean(values), 1.96 * statistics.stdev(values) / pairs**0.5
        results[f"{kind}, % of a step"] = f"{mean:.2f} [{mean - error:.2f}, {mean + error:.2f}]"
    return results


def uneven(places: int = 32, count: int = 64) -> dict:
    """Requests of 10 to 100 tokens through 32 places, in int8, until none is left waiting."""
    reasoner, draws = reflctrl.load(precision="int8", max_batch=places), random.Random(0)
    requests = reasoner.requests(sample(builtin_questions(), count, 0), -0.48, seed=0)
    requests = [replace(request, max_tokens=draws.randint(10, 100)) for request in requests]
    runner, passes, started = reasoner.engine._runner, [], set()
    forward = runner.forward

    def noting(chunks, batch):
        if len(started) < count:
            passes.append((time.perf_counter(), len(chunks), len(batch.tokens)))
        started.update(chunk.sequence.request.seed for chunk in chunks)
        return forward(chunks, batch)

    runner.forward = noting
    list(reasoner.run(requests))
    steps = [(b[0] - a[0], *a[1:]) for a, b in pairwise(passes)]
    steps = steps[next(n for n, step in enumerate(steps) if step[1] == places) :]
    full = [step for step in steps if step[1] == step[2] == places]

    def rate(some: list) -> float:
        return sum(rows for *_, rows in some) / sum(seconds for seconds, *_ in some)

    return {
        "uneven job, places in use": f"{statistics.mean(s[1] for s in steps):.1f} of {places}",
        "uneven job, tokens a second, prompts included": f"{rate(steps):.0f}",
        "its passes of a full batch alone, tokens a second": f"{rate(full):.0f}",
    }


def start_up(runs: int = 5) -> dict:
    results = {"`--help`, seconds": spread(watch("--help")[1] for _ in range(2 * runs))}
    for options in ([], ["--precision", "int8"], ["--draft"]):
        command = ["ask", QUESTION, "--max-tokens", "8", *options]
        _warm_up, *timed = (watch(*command) for _ in range(1 + (2 if options else runs)))
        name = " ".join(["`ask", *options]) + "`"
        results[f"{name}, seconds to the first word"] = spread((each[0] for each in timed), 1)
        results[f"{name}, peak GB"] = spread(each[2] for each in timed)
    return results


def scaling() -> dict:
    """`fit --traces` on a tiny random model, where anything that grows with the data would show."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import tiny

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        model, traces = tiny.save(folder), Path(folder, "traces.jsonl")
        response = "First this.\n\nWait, is that so?\n\nIt is, as far as I can tell.\n\n" * 8
        for count in (20, 20, 200, 2000):  # the first run compiles the kernels
            rows = ({"question": f"Why {n}?", "response": response} for n in range(count))
            traces.write_text("\n".join(map(json.dumps, rows)))
            command = "fit", "--model", model, "--traces", str(traces), "--out", f"{folder}/out"
            _, seconds, peak = watch(*command, "--force")
            results[f"`fit` on {count:,} traces"] = f"{seconds:.1f} s, {peak:.2f} GB"
    return results


if __name__ == "__main__":
    measure_all(__doc__, start_up, scaling, overheads, uneven)
