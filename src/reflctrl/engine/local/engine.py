"""The local engine's loop: schedule, run, sample, report."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import ReflctrlError
from ...reasoning.chat import ChatFormat
from ...reasoning.transcript import FinishReason
from ...steering.direction import missing_direction
from ...steering.identity import Identity
from ...steering.rule import Rule
from ...steering.sites import Sites
from ..protocol import Request, Sampling, Update
from . import checkpoint
from .blocks import BLOCK
from .sampler import draw, penalise_repeats, sample
from .scheduler import Scheduler
from .sequence import Chunk, Sequence
from .setup import Settings, prepare


class LocalEngine:
    """Takes over `model`, whose layers it may replace. Safe to call from several threads."""

    def __init__(
        self, model: Any, chat: ChatFormat, vectors: Tensor | None, settings: Settings
    ) -> None:
        config = model.config.get_text_config()
        self.rule = Rule(chat, config.vocab_size)
        self.identity = Identity.of(model)
        self.sampling = checkpoint.default_sampling(model)
        self.stop_tokens = checkpoint.stop_tokens(model, chat.tokenizer)
        self.precision = "int8" if settings.int8 else str(model.dtype).removeprefix("torch.")
        self._context = getattr(config, "max_position_embeddings", sys.maxsize)
        self._device = settings.device
        self._runner, limits = prepare(model, settings)
        self._sites = Sites(model, vectors)
        self._scheduler = Scheduler(limits)
        self.max_batch = limits.sequences
        self._lock = threading.RLock()

    def check(self, request: Request) -> None:
        given = len(request.prompt) + len(request.replay)
        if not request.prompt:
            raise ReflctrlError("the prompt is empty")
        if given + bool(request.max_tokens) > self._context:
            raise ReflctrlError(
                f"the {'trace' if request.replay else 'prompt'} has {given:,} tokens, but the "
                f"context of {self.identity.name} holds {self._context:,}, response included"
            )
        length = min(given + request.max_tokens, self._context)
        if length > (room := self._scheduler.limits.blocks * BLOCK):
            raise ReflctrlError(
                f"the request may reach {length:,} tokens, but there is memory to cache {room:,}; "
                "lower --max-tokens or free some memory"
            )
        if request.control.strength and self._sites.vectors is None:
            raise missing_direction(self.identity.name)
        request.control.gains(self._sites.depth)

    def submit(self, request: Request, deliver: Callable[[Update], None]) -> Hashable:
        self.check(request)
        sequence = Sequence(request, deliver, self.rule, self._context)
        with self._lock:
            self._scheduler.waiting.append(sequence)
        return sequence

    def cancel(self, handle: Hashable) -> None:
        assert isinstance(handle, Sequence)
        with self._lock:
            self._scheduler.remove(handle)

    @torch.inference_mode()
    def step(self) -> None:
        with self._lock:
            try:
                for chunks in self._runner.passes(self._scheduler.schedule()):
                    states = [self._states(chunk) for chunk in chunks]
                    logits, readings = self._run(chunks, states)
                    sampled = self._sample(chunks, states, logits)
                    for chunk, tokens, reading in zip(chunks, sampled, readings, strict=True):
                        self._advance(chunk, tokens, reading)
            except BaseException:
                self._scheduler.forget_cache()
                raise

    def _states(self, chunk: Chunk) -> Tensor:
        """The rule's state before the chunk, and after each of its tokens."""
        known, own = chunk.sequence.states, len(chunk.tokens) - chunk.guesses
        states = [known[max(chunk.start - 1, 0)], *known[chunk.start : chunk.start + own]]
        return torch.tensor(states + self.rule.follow(states[-1], chunk.tokens[own:]))

    def _run(
        self, chunks: list[Chunk], states: list[Tensor]
    ) -> tuple[Tensor, list[dict[int, Tensor]]]:
        """One steered pass. Returns its logits, and each chunk's activations by position."""
        offsets = list(accumulate((len(chunk.tokens) for chunk in chunks), initial=0))
        gains = np.zeros((offsets[-1], 2, self._sites.depth), np.float32)
        wanted: dict[int, tuple[int, int]] = {}  # row -> chunk, position
        for index, (chunk, state) in enumerate(zip(chunks, states, strict=True)):
            sequence, request = chunk.sequence, chunk.sequence.request
            positions = torch.arange(chunk.start, chunk.end)
            if request.control.strength:
                generated = positions >= sequence.prompt_length
                steered = self.rule.steered(request.control, state[1:], generated).numpy()
                if steered.any():
                    rows = offsets[index] + np.flatnonzero(steered)
                    gains[rows] = request.control.gains(self._sites.depth)
            if request.capture:
                captured = self.rule.captured(request.capture, state[:-1], state[1:])
                for position in positions[captured & (positions >= sequence.read)].tolist():
                    wanted[offsets[index] + position - chunk.start] = index, position

        sites, device = self._sites, self._device
        sites.gains = torch.from_numpy(gains).to(device) if gains.any() else None
        sites.rows_to_read = torch.tensor(list(wanted), device=device) if wanted else None
        with sites.attached() if wanted or gains.any() else nullcontext():
            logits = self._runner.forward(chunks).float()

        readings: list[dict[int, Tensor]] = [{} for _ in chunks]
        if wanted:
            for (index, position), row in zip(wanted.values(), sites.take_readings(), strict=True):
                readings[index][position] = row.clone()
        return logits, readings

    def _sample(self, chunks: list[Chunk], states: list[Tensor], logits: Tensor) -> list[list[int]]:
        """For each chunk, the token after its own last one and after each of its guesses."""
        if logits.sum(-1).isnan().any():
            raise ReflctrlError("the model's output is not a number; lower the strength")
        groups: dict[Sampling, dict[int, float]] = defaultdict(dict)  # row -> its draw
        offsets = list(accumulate((chunk.samples for chunk in chunks), initial=0))
        for chunk, state, first in zip(chunks, states, offsets, strict=False):
            sequence, request = chunk.sequence, chunk.sequence.request
            for row, length in enumerate(
                range(chunk.end - chunk.samples + 1, chunk.end + 1), first
            ):
                count = length - sequence.prompt_length
                if (penalty := request.sampling.repetition_penalty) != 1:
                    seen = sequence.tokens[: chunk.start] + chunk.tokens[: length - chunk.start]
                    penalise_repeats(logits[row], seen, penalty)
                if request.control.constrains:
                    logits[row] = self.rule.constrain(
                        request.control,
                        logits[row],
                        state[length - chunk.start],
                        torch.tensor(count),
                    )
                groups[request.sampling][row] = draw(request.seed, count)
        tokens = np.empty(len(logits), int)
        for sampling, draws in groups.items():
            rows = logits if len(groups) == 1 else logits[list(draws)]
            tokens[list(draws)] = sample(rows, sampling, list(draws.values()))
        return [tokens[first:last].tolist() for first, last in pairwise(offsets)]

    def _advance(self, chunk: Chunk, sampled: list[int], readings: dict[int, Tensor]) -> None:
        sequence = chunk.sequence
        sequence.computed = chunk.end - chunk.guesses
        finish_reason: FinishReason | None = None
        for token in sampled:
            sequence.states += self.rule.follow(sequence.states[-1], [token])
            sequence.tokens.append(token)
            if token in self.stop_tokens:
                finish_reason = "stop"
                break
            fed = sequence.computed - chunk.start
            if chunk.tokens[fed : fed + 1] != [token]:
                break
            sequence.computed += 1  # a right guess, so what was computed from it stands

        known = len(sequence.tokens) if sampled else sequence.computed
        if known >= sequence.max_length:
            finish_reason = finish_reason or "length"
        if finish_reason or known > sequence.reported or readings:
            update = Update(
                tokens=sequence.tokens[sequence.reported : known],
                activations={
                    position - sequence.prompt_length: reading
                    for position, reading in readings.items()
                    if position < sequence.computed
                },
                finish_reason=finish_reason,
            )
            sequence.read = max(sequence.read, sequence.computed)
            sequence.reported = max(sequence.reported, known)
            if finish_reason:
                self._scheduler.remove(sequence)
            sequence.deliver(update)
