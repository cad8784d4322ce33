"""One engine's side of `speed.py`: reads its jobs as JSON on stdin, and writes a file of timings.

Each engine runs in a process of its own, and vLLM in an environment of its own, so every class
imports what it needs. A job is `requests` prompts of token ids that each get `tokens` new tokens.
`run` returns the seconds for the whole job and, where the engine tells, its decoding rate.

A `cached` job starts with each prompt already in the cache. Reading 32 long prompts would take
most of an hour, so each request's own memory is filled without running the model.
"""

import json
import os
import sys
import time
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from records import append

SAMPLING = {"temperature": 0.6, "top_p": 0.95}


class Reflctrl:
    """Steers, with every request at a different strength."""

    def __init__(self, setting: str, model: str, device: str, direction: str | None, **_) -> None:
        import reflctrl

        precision, _, draft = setting.partition("+")
        self.reasoner = reflctrl.load(
            model, direction=direction, precision=precision, device=device, draft=bool(draft)
        )
        self.reasoner.engine.stop_tokens = frozenset()  # as for the peers, so that work is equal

    def run(self, prompts: list[list[int]], tokens: int, cached: bool) -> tuple[float, float]:
        from reflctrl import Control
        from reflctrl.engine.protocol import Request

        engine, count = self.reasoner.engine, len(prompts)
        sampling = replace(engine.sampling, **SAMPLING)
        requests = [
            Request(prompt, tokens + cached, Control(-0.48 - n / 100), sampling, seed=n)
            for n, prompt in enumerate(prompts)
        ]
        limits = engine._scheduler.limits
        if cached:
            self.skip_next_pass()
            # No guessing either, since text that follows an invented cache says nothing of real.
            engine._scheduler.limits = replace(limits, tokens=sys.maxsize, free_rows=0)
        counts, marks, step = [0] * count, [], engine.step

        def marked_step() -> None:
            if all(counts) and max(counts) < tokens + cached:  # the batch is full
                marks.append((time.perf_counter(), sum(counts)))
            step()

        engine.step, start = marked_step, time.perf_counter()
        for index, response in self.reasoner.run(requests, partial=True):
            counts[index] = response.thinking_tokens + response.answer_tokens
        seconds = time.perf_counter() - (marks[0][0] if cached else start)
        engine.step, engine._scheduler.limits = step, limits
        assert sum(counts) == count * (tokens + cached)
        return seconds, (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])

    def skip_next_pass(self) -> None:
        import torch

        from reflctrl.engine.local.batch import Output

        runner = self.reasoner.engine._runner

        def fill(chunks, batch):
            del runner.forward
            for cache in runner._caches.values():
                if hasattr(cache, "_stored"):  # on a CPU, a page exists once it is written
                    for part in (*cache._stored, cache._scales):
                        part[: int(batch.tables.max()) + 1] = 0
            return Output(torch.randn(len(batch.sampled), 64))

        runner.forward = fill


class Transformers:
    """Is handed the cache of the prompts' common start, as the others keep it themselves."""

    def __init__(self, _setting: str, model: str, device: str, **_) -> None:
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16").to(device)
        self.model.requires_grad_(False)
        self.start: list = []
        self.times: list[float] = []

    def put(self, _tokens) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def run(self, prompts: list[list[int]], tokens: int, cached: bool) -> tuple[float, float]:
        import torch
        from transformers import DynamicCache

        if not self.start:  # the first job is the warm-up, which shares the system prompt
            alike = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))
            ids = torch.tensor([[tokens[0] for tokens in alike]], device=self.model.device)
            output = self.model(ids, use_cache=True, logits_to_keep=1)
            self.name = "cache" if "cache" in output else "past_key_values"
            self.start = [(layer.keys, layer.values) for layer in output[self.name].layers]
        shared = self.start[0][0].shape[2]
        length, cache = len(prompts[0]) - 1 if cached else shared, DynamicCache()
        for layer, pair in enumerate(self.start):
            places = torch.arange(length) % shared
            cache.update(*(x[:, :, places].repeat(len(prompts), 1, 1, 1) for x in pair), layer)

        width = max(map(len, prompts))
        padded = [[*p[:length], *[-1] * (width - len(p)), *p[length:]] for p in prompts]
        ids, self.times = torch.tensor(padded, device=self.model.device), []
        began = time.perf_counter()
        self.model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=tokens,
            eos_token_id=None,
            do_sample=True,
            use_cache=True,  # SmolLM3's config turns it off, which would be no fair comparison
            streamer=self,
            **{self.name: cache},
            **SAMPLING,
        )
        _prompt, first, *rest = self.times
        assert len(rest) == tokens - 1
        return rest[-1] - began, len(prompts) * len(rest) / (rest[-1] - first)


class Skipping:
    """Mixed into vLLM's worker, to fill its cache without running the model."""

    def skip_passes(self, skip: bool) -> None:
        import torch

        runner = self.model_runner
        size, dtype = runner.model_config.get_hidden_size(), runner.model_config.dtype
        if skip:
            runner._model_forward = lambda positions, **_: torch.zeros(
                positions.shape[-1], size, dtype=dtype
            )
        else:
            del runner._model_forward


class Vllm:
    def __init__(self, setting: str, model: str, longest: int, cache_gib: int, **_) -> None:
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", str(cache_gib))
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", f"0-{os.cpu_count() - 1}")
        os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
        from vllm import LLM

        self.llm = LLM(
            model,
            dtype="bfloat16",
            enforce_eager=setting == "vllm-eager",
            max_model_len=longest,
            max_num_seqs=64,
            enable_prefix_caching=True,
            worker_extension_cls="engines.Skipping",
        )

    def run(self, prompts: list[list[int]], tokens: int, cached: bool) -> tuple[float, None]:
        if cached:
            self.llm.collective_rpc("skip_passes", args=(True,))
            self.generate(prompts, 1)
            self.llm.collective_rpc("skip_passes", args=(False,))
        start = time.perf_counter()
        outputs = self.generate(prompts, tokens)
        seconds = time.perf_counter() - start
        assert not cached or all(o.num_cached_tokens == len(prompts[0]) - 1 for o in outputs)
        return seconds, None

    def generate(self, prompts: list[list[int]], tokens: int) -> list:
        from vllm import SamplingParams

        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, **SAMPLING)
        given = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self.llm.generate(given, sampling, use_tqdm=False)


def main(setting: str, out: str) -> None:
    plan = json.load(sys.stdin)
    kind = {"vllm": Vllm, "transformers": Transformers}.get(setting.partition("-")[0], Reflctrl)
    engine = kind(setting, **plan)
    engine.run(plan["warm_up"], 12, cached=False)
    for job in plan["jobs"]:
        prompts = job.pop("prompts")
        seconds, decoding = engine.run(prompts, job["tokens"], cached=bool(job["context"]))
        rate = len(prompts) * job["tokens"] / seconds
        row = {"engine": setting, **job, "rate": round(rate, 2)}
        append(Path(out), row | {"decoding": decoding and round(decoding, 2)})


if __name__ == "__main__":
    main(*sys.argv[1:])
