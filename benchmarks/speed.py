"""reflctrl against `transformers.generate`, on the same prompts in one run. Use an idle machine.

The rate is that of decoding: tokens after every request has its first, over the time they took.
reflctrl steers, transformers does not, and both sample with the model's defaults.
"""

import argparse
import gc
import json
import statistics
import time
from pathlib import Path

import torch
import transformers

import reflctrl
from reflctrl.evaluation.datasets import builtin_questions
from reflctrl.options import DEFAULT_MODEL, DEFAULT_STRENGTH


class Clock(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_rate(model, tokenizer, conversations: list, tokens: int) -> float:
    inputs = tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(model.device)
    clock = Clock()
    # SmolLM3's config turns the cache off, which would be no fair comparison.
    model.generate(**inputs, max_new_tokens=tokens, use_cache=True, streamer=clock)
    _prompt, first, *rest = clock.times
    return len(conversations) * len(rest) / (rest[-1] - first)


def reflctrl_rate(reasoner, conversations: list, tokens: int) -> float:
    """Timed until the first request ends, so that the batch is full throughout."""
    counts, start = [0] * len(conversations), None
    stream = reasoner.stream(conversations, DEFAULT_STRENGTH, max_tokens=tokens, seed=0)
    for index, response in stream:
        counts[index] = response.thinking_tokens + response.answer_tokens
        if start is None and all(counts):
            start, before = time.perf_counter(), sum(counts)
        if response.finish_reason:
            break
    stream.close()
    return (sum(counts) - before) / (time.perf_counter() - start)


def conversations(batch: int, repeat: int) -> list:
    """Other questions each repeat. SmolLM3's long default system prompt is left out, because
    transformers would spend most of the run reading it once for each request."""
    system = {"role": "system", "content": "/system_override Think step by step."}
    questions = builtin_questions()[3::7] + builtin_questions()[::7] + builtin_questions()[5::7]
    picked = (questions * (1 + repeat))[repeat * batch :][:batch]
    return [[system, {"role": "user", "content": question}] for question in picked]


def measure(options: argparse.Namespace) -> dict:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model.to(options.device)
    results = {}
    for precision, batch, tokens in (("bfloat16", 1, 128), ("int8", 32, 48)):
        if precision == "int8" and options.device != "cpu":
            precision = "bfloat16"
        reasoner = reflctrl.load(options.model, precision=precision, device=options.device)
        transformers_rate(
            model, tokenizer, [[{"role": "system", "content": "/system_override"}]], 2
        )
        reasoner.generate(conversations(1, 0), DEFAULT_STRENGTH, max_tokens=2)
        # In turns, because a shared machine's speed drifts. transformers' rate does not depend on
        # the text, so a few steps measure it.
        pairs = []
        for repeat in range(options.repeats if batch == 1 else options.batch_repeats):
            work = conversations(batch, repeat)
            theirs = transformers_rate(model, tokenizer, work, 24 if batch == 1 else 5)
            pairs.append(
                {"transformers": theirs, "reflctrl": reflctrl_rate(reasoner, work, tokens)}
            )
            print(precision, batch, pairs[-1], flush=True)
        results[f"{precision}, batch {batch}"] = pairs
        del reasoner
        gc.collect()
    return results


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--batch-repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, help="also save the rates as JSON")
    options = parser.parse_args()
    results = measure(options)
    if options.out:
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        options.out.write_text(
            json.dumps({**versions, "tokens a second": results}, indent=1) + "\n"
        )
    print(
        "| reflctrl's setting | Runs | transformers, bfloat16 | reflctrl | Ratio |\n"
        + "|---" * 5
        + "|"
    )
    for name, pairs in results.items():
        theirs, ours = ([pair[side] for pair in pairs] for side in ("transformers", "reflctrl"))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(f"| {name} | {len(pairs)} | {spread(theirs)} | {spread(ours)} | {spread(ratios)} |")
