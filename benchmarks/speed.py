"""reflctrl and its peers on the same jobs, in one run. Use an idle machine.

The engines take turns, round after round, because a shared machine's speed drifts. Timings are
appended to the results file, so running again resumes, and on a complete file only prints the
tables. Use a new file for another model or machine.
"""

import argparse
import json
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import torch
from records import read, spread, table
from transformers import AutoConfig

from reflctrl.engine.local.checkpoint import load_tokenizer
from reflctrl.engine.local.setup import bytes_per_token
from reflctrl.evaluation.datasets import INSTRUCTION, builtin_questions, sample
from reflctrl.options import DEFAULT_MODEL, PROMPT_DATE
from reflctrl.reasoning.chat import ChatFormat

PEERS = ("transformers", "vllm-eager", "vllm-compiled")
OURS = ("bfloat16", "bfloat16+draft", "int8")
# The closest rivals run next to one another.
TURNS = ("int8", "vllm-compiled", "bfloat16", "bfloat16+draft", "transformers", "vllm-eager")


def prompt(chat: ChatFormat, question: str) -> list[int]:
    """With the instruction first, SmolLM3's common start fills two of vLLM's blocks of 128.

    Otherwise vLLM would recompute 100 tokens of it for each request.
    """
    return chat.prompt(f"{INSTRUCTION} Keep to the point.\n{question}", date=PROMPT_DATE)


def jobs(options: argparse.Namespace, chat: ChatFormat, turn: int) -> list[dict]:
    """Each round has its own questions. Context 0 stands for the questions as they are."""
    questions, noise, found = sample(builtin_questions(), None, turn), random.Random(turn), []
    for context in options.contexts:
        for count in options.requests:
            if context:
                prompts = [noise.choices(range(200), k=context + 1) for _ in range(count)]
            else:
                prompts = [prompt(chat, questions.pop()) for _ in range(count)]
            tokens = options.tokens_in_context if context else options.tokens
            job = {"round": turn, "context": context, "requests": count, "tokens": tokens}
            found.append(job | {"prompts": prompts})
    return found


def measure(options: argparse.Namespace) -> None:
    chat = ChatFormat(load_tokenizer(options.model))
    longest = max(*options.contexts, 512) + 256
    per_token = bytes_per_token(AutoConfig.from_pretrained(options.model), (torch.bfloat16,) * 2)
    plan = {
        "model": options.model,
        "direction": options.direction,
        "device": options.device,
        "longest": longest,
        "cache_gib": -(-longest * max(options.requests) * per_token // 2**30),
        "warm_up": [prompt(chat, text) for text in ("Count to 9.", "Why 3?")],
    }
    for turn in range(options.rounds):
        for engine in options.engines:
            done = {
                (row["context"], row["requests"])
                for row in read(options.results)
                if (row["engine"], row["round"]) == (engine, turn)
            }
            todo = [
                job
                for job in jobs(options, chat, turn)
                if (job["context"], job["requests"]) not in done and is_run(engine, job)
            ]
            if todo:
                python = options.vllm_python if engine.startswith("vllm") else sys.executable
                command = [python, Path(__file__).with_name("engines.py"), engine, options.results]
                given = json.dumps(plan | {"jobs": todo})
                subprocess.run(command, input=given, text=True, stdout=sys.stderr, check=True)


def is_run(engine: str, job: dict) -> bool:
    if engine.endswith("+draft"):  # only a small batch of real text has anything to draft
        return job["requests"] == 1 and not job["context"]
    # The slower peers are not the ones to beat, and take minutes, so one round has to do.
    if engine == "vllm-eager" or (engine == "transformers" and job["context"]):
        return job["round"] == 0
    return True


def report(rows: list[dict]) -> None:
    """Medians and ranges over the rounds. A ratio is taken within each round."""
    engines = [name for name in PEERS + OURS if any(row["engine"] == name for row in rows)]
    for measure in ("rate", "decoding"):
        cells: dict[tuple[int, int], dict[str, dict]] = defaultdict(lambda: defaultdict(dict))
        for row in rows:
            if row[measure] and (measure == "rate" or not row["context"]):
                cells[row["context"], row["requests"]][row["engine"]][row["round"]] = row[measure]
        rates, ratios = [], []
        for (context, count), cell in sorted(cells.items()):
            job = [f"{context:,}" if context else "short", count]
            rates.append([*job, *(spread(cell[name].values(), 1) for name in engines)])
            peer = max(PEERS, key=lambda name: cell[name].get(0, 0))  # all ran in the first round
            paired = (
                [rate / cell[peer][turn] for turn, rate in cell[name].items() if turn in cell[peer]]
                for name in OURS
            )
            ratios.append([*job, peer, *map(spread, paired)])
        print("Whole jobs" if measure == "rate" else "Decoding with a full batch", "\n")
        print(table(["Context", "Requests", *engines], rates))
        print(table(["Context", "Requests", "Fastest peer", *OURS], ratios))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--engines", nargs="*", choices=TURNS, default=TURNS)
    parser.add_argument("--vllm-python", default=sys.executable, help="an interpreter with vLLM")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--direction")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 8, 32])
    # Multiples of vLLM's block, so that it has nothing to recompute.
    parser.add_argument("--contexts", nargs="+", type=int, default=[0, 1280, 4096])
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--tokens-in-context", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3, help="0 only prints the tables")
    options = parser.parse_args()
    if options.rounds:
        measure(options)
    report(read(options.results))
