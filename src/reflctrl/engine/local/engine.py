"""The local engine's loop: schedule, run, sample, report."""

import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import ReflctrlError
from ...options import SITES
from ...reasoning.chat import ChatFormat
from ...steering.direction import missing_direction
from ...steering.identity import Identity
from ...steering.rule import Rule
from ...steering.sites import Sites
from ..protocol import Request, Update
from . import checkpoint
from .blocks import BLOCK
from .guessing import draft, look_up
from .sampler import choose_tokens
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
        self._runner, limits, self._rough = prepare(model, settings)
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
                    self._guess(chunks)
                    for sequence, update in self._advance(chunks):
                        if update.finish_reason:
                            self._scheduler.remove(sequence)
                        if update.tokens or update.activations or update.finish_reason:
                            sequence.deliver(update)
            except BaseException:
                self._scheduler.forget_cache()
                raise

    def _guess(self, chunks: list[Chunk]) -> None:
        chunks = [chunk for chunk in chunks if chunk.spare]
        if chunks and self._rough:
            with self._rough():
                guesses = draft(chunks, self._advance)
        else:
            guesses = [look_up(chunk.sequence.tokens, chunk.spare) for chunk in chunks]
        for chunk, tokens in zip(chunks, guesses, strict=True):
            chunk.add_guesses(tokens)

    def _advance(self, chunks: list[Chunk]) -> list[tuple[Sequence, Update]]:
        logits, readings = self._run(chunks)
        sampled = choose_tokens(chunks, logits)
        return [
            (chunk.sequence, chunk.sequence.advance(chunk, tokens, reading, self.stop_tokens))
            for chunk, tokens, reading in zip(chunks, sampled, readings, strict=True)
        ]

    def _run(self, chunks: list[Chunk]) -> tuple[Tensor, list[dict[int, Tensor]]]:
        """One steered pass. Returns its logits, and each chunk's activations by position."""
        sites, device = self._sites, self._device
        gains = np.zeros((sum(len(c.tokens) for c in chunks), len(SITES), sites.depth), np.float32)
        captured = [chunk.captured() for chunk in chunks]
        rows_to_read, first_row = [], 0
        for chunk, positions in zip(chunks, captured, strict=True):
            shift = first_row - chunk.start
            rows_to_read += [position + shift for position in positions]
            if rows := [position + shift for position in chunk.steered()]:
                gains[rows] = chunk.sequence.request.control.gains(sites.depth)
            first_row += len(chunk.tokens)

        sites.gains = torch.from_numpy(gains).to(device) if gains.any() else None
        sites.rows_to_read = torch.tensor(rows_to_read, device=device) if rows_to_read else None
        # Most passes have no delimiter, and run without hooks.
        with sites.attached() if rows_to_read or gains.any() else nullcontext():
            logits = self._runner.forward(chunks).float()
        readings = iter(sites.take_readings() if rows_to_read else ())
        return logits, [{p: next(readings).clone() for p in positions} for positions in captured]
