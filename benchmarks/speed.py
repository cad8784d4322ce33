"""reflctrl against `transformers.generate`, on the same prompts in one run. Use an idle machine.

Each run samples one question, once or 32 times. The rate is that of decoding:
tokens after every request has its first, over the time they took.
reflctrl steers, transformers does not, and both sample with the model's defaults.
"""

import argparse
import gc
import json
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers

import reflctrl
from reflctrl.evaluation.datasets import builtin_questions, sample
from reflctrl.options import DEFAULT_MODEL, DEFAULT_STRENGTH


class Clock(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@torch.inference_mode()
def transformers_rate(model, tokenizer, conversation: list, batch: int, steps: int) -> float:
    prompt = tokenizer.apply_chat_template(
        conversation, add_generation_prompt=True, return_tensors="pt"
    ).input_ids.to(model.device)
    # The prompt is read once and its cache copied. That is untimed, and saves minutes on a CPU.
    output = model(prompt[:, :-1], use_cache=True, logits_to_keep=1)
    name = "cache" if "cache" in output else "past_key_values"
    output[name].batch_repeat_interleave(batch)
    prompts, clock = prompt.repeat(batch, 1), Clock()
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=steps + 1,
        use_cache=True,  # SmolLM3's config turns it off, which would be no fair comparison
        streamer=clock,
        **{name: output[name]},
    )
    _prompt, first, *rest = clock.times
    return batch * len(rest) / (rest[-1] - first)


def reflctrl_rate(reasoner, conversation: list, batch: int, tokens: int) -> float:
    """Timed until the first request ends, so that the batch is full throughout."""
    counts, start = [0] * batch, None
    stream = reasoner.stream([conversation] * batch, DEFAULT_STRENGTH, max_tokens=tokens, seed=0)
    for index, response in stream:
        counts[index] = response.thinking_tokens + response.answer_tokens
        if start is None and all(counts):
            start, before = time.perf_counter(), sum(counts)
        if response.finish_reason:
            break
    stream.close()
    return (sum(counts) - before) / (time.perf_counter() - start)


def conversation(question: str) -> list:
    """With a short system prompt: transformers takes minutes to read SmolLM3's own on a CPU."""
    system = "/system_override Think in <think> </think> tags, and then answer."
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def measure(options: argparse.Namespace) -> dict:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model.to(options.device)
    fastest = "int8" if options.device == "cpu" else "bfloat16"
    results = {}
    # reflctrl's rate for one request depends on the text, so it writes a longer stretch. That of
    # transformers does not, so a few steps measure it.
    for precision, batch, tokens, steps in (("bfloat16", 1, 200, 16), (fastest, 32, 24, 2)):
        reasoner = reflctrl.load(options.model, precision=precision, device=options.device)
        reasoner.generate([conversation("Warm up.")], DEFAULT_STRENGTH, max_tokens=2)
        pairs = results[f"{precision}, batch {batch}"] = []
        # In turns, because a shared machine's speed drifts.
        for question in sample(builtin_questions(), options.repeats, seed=1):
            asked = conversation(question)
            theirs = transformers_rate(model, tokenizer, asked, batch, steps)
            ours = reflctrl_rate(reasoner, asked, batch, tokens)
            pairs.append({"transformers": round(theirs, 3), "reflctrl": round(ours, 3)})
            print(precision, batch, pairs[-1], file=sys.stderr)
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
