"""How far the engine's next-token distributions are from transformers' in bfloat16.

Each trace is replayed through both. The measure is KL(transformers || engine) in nats at every
token of the response, at temperature 1. The interval resamples traces.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from records import append, read, table
from transformers import AutoModelForCausalLM

import reflctrl
from reflctrl.engine.protocol import Request
from reflctrl.evaluation.datasets import read_traces, sample, with_instruction
from reflctrl.options import DEFAULT_MODEL, PROMPT_DATE


def engine_logits(reasoner: reflctrl.Reasoner, prompt: list[int], response: list[int]):
    """The logits before each token of the response, which the engine does not normally keep."""
    runner, found = reasoner.engine._runner, []
    forward = runner.forward

    def keeping(chunks, batch):
        wanted = (batch.positions >= len(prompt) - 1).nonzero()[:, 0]
        output = forward(chunks, replace(batch, sampled=wanted))
        found.append(output.logits)
        return output._replace(logits=output.logits[:0])

    runner.forward = keeping
    list(reasoner.run([Request(prompt, 0, replay=response[:-1])]))
    runner.forward = forward
    return torch.cat(found)


@torch.inference_mode()
def measure(options: argparse.Namespace) -> None:
    reference = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    tags = reflctrl.Tags("<think>", "</think>")
    engines = {p: reflctrl.load(options.model, precision=p, tags=tags) for p in options.precisions}
    done = {(row["trace"], row["precision"]) for row in read(options.results)}
    for number, trace in enumerate(sample(read_traces(options.traces), options.limit, seed=0)):
        if not (todo := [precision for precision in engines if (number, precision) not in done]):
            continue
        chat = engines[todo[0]].chat
        prompt = chat.prompt(with_instruction(trace.question), date=PROMPT_DATE)
        response = chat.encode(trace.response)[: options.max_tokens]
        tokens = torch.tensor([prompt + response[:-1]])
        expected = reference(tokens, logits_to_keep=len(response)).logits[0].float().log_softmax(-1)
        for precision in todo:
            actual = engine_logits(engines[precision], prompt, response).log_softmax(-1)
            divergence = torch.kl_div(actual, expected, reduction=2, log_target=True)
            agreed = (actual.argmax(-1) == expected.argmax(-1)).sum()
            row = {"trace": number, "precision": precision, "tokens": len(response)}
            append(options.results, row | {"kl": float(divergence), "agreed": int(agreed)})


def report(rows: list[dict]) -> None:
    lines = []
    for precision in dict.fromkeys(row["precision"] for row in rows):
        own = [row for row in rows if row["precision"] == precision]
        kl, agreed, tokens = (np.array([r[key] for r in own]) for key in ("kl", "agreed", "tokens"))
        picks = np.random.default_rng(0).integers(len(own), size=(10_000, len(own)))
        low, high = np.percentile(kl[picks].sum(1) / tokens[picks].sum(1), [2.5, 97.5])
        mean, same = kl.sum() / tokens.sum(), agreed.sum() / tokens.sum()
        interval = f"{mean:.4f} [{low:.4f}, {high:.4f}]"
        lines.append([precision, len(own), f"{tokens.sum():,}", interval, f"{same:.1%}"])
    print(table(["Precision", "Traces", "Tokens", "Mean KL", "Same likeliest token"], lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--traces", type=Path, help="as for `fit`; without it, only report")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precisions", nargs="+", default=["bfloat16", "int8"])
    parser.add_argument("--limit", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=2048)
    options = parser.parse_args()
    if options.traces:
        measure(options)
    report(read(options.results))
