"""The local engine's loop: schedule, run, sample, report."""

import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ...errors import ContextExceeded, ReflctrlError
from ...reasoning.chat import ChatFormat
from ...steering.direction import Direction
from ...steering.efforts import check_control
from ...steering.identity import Identity, fingerprint
from ...steering.layers import shape_of
from ...steering.rule import Rule
from ..protocol import Request, Update
from . import checkpoint
from .batch import Batch
from .blocks import BLOCK
from .guessing import draft, look_up
from .sampler import NotANumber, choose_tokens
from .scheduler import Scheduler
from .sequence import Chunk, Sequence
from .setup import Settings, prepare


class LocalEngine:
    """Takes over `model`, whose layers it may replace. Safe to call from several threads."""

    def __init__(
        self, model: Any, chat: ChatFormat, direction: Direction | None, settings: Settings
    ) -> None:
        config = model.config.get_text_config()
        self.rule = Rule(chat, config.vocab_size)
        self.identity, self.shape = Identity.of(model), shape_of(model)
        self.fingerprint = fingerprint(model)
        self.sampling = checkpoint.default_sampling(model)
        self.stop_tokens = checkpoint.stop_tokens(model, chat.tokenizer)
        self.precision = "int8" if settings.int8 else str(model.dtype).removeprefix("torch.")
        self.context = getattr(config, "max_position_embeddings", sys.maxsize)
        prepared = prepare(model, direction, settings)
        self._runner, self._sites, self._rough = prepared.runner, prepared.sites, prepared.rough
        self._scheduler = Scheduler(prepared.limits)
        self.max_batch = settings.max_batch
        self._lock = threading.RLock()

    def use(self, direction: Direction) -> None:
        with self._lock:
            self._sites.use(direction)
            self._forget_cache()  # it holds steered responses, and graphs hold the old vectors

    def check(self, request: Request) -> None:
        given = len(request.prompt) + len(request.replay)
        if not request.prompt:
            raise ReflctrlError("the prompt is empty")
        if given + bool(request.max_tokens) > self.context:
            raise ContextExceeded(
                f"the {'trace' if request.replay else 'prompt'} has {given:,} tokens, but the "
                f"context of {self.identity.name} holds {self.context:,}, response included"
            )
        length = min(given + request.max_tokens, self.context)
        if length > (room := self._scheduler.limits.blocks * BLOCK):
            raise ReflctrlError(
                f"the request may reach {length:,} tokens, but there is memory to cache {room:,}; "
                "lower --max-tokens or free some memory"
            )
        check_control(request.control, self._sites.direction, self.identity.name, self.shape[0])

    def submit(self, request: Request, deliver: Callable[[Update], None]) -> Hashable:
        self.check(request)
        sequence = Sequence(request, deliver, self.rule, self.context)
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
                        if any(vars(update).values()):
                            sequence.deliver(update)
            except NotANumber as error:
                self._fail(error.args[0].sequence.request)
            except BaseException:
                self._forget_cache()
                raise

    @torch.inference_mode()
    def culprit(self) -> Hashable | None:
        with self._lock:
            for sequence in reversed(self._scheduler.waiting):
                alone = Scheduler(self._scheduler.limits)
                alone.waiting.append(sequence.scout(1))
                try:
                    while not self._advance(alone.schedule())[0][1].finish_reason:
                        pass
                except Exception:
                    return sequence
                finally:
                    self._forget_cache()
        return None

    def _fail(self, request: Request) -> None:
        """The others are computed again, because what it left in the cache could infect them."""
        sequence = next(each for each in self._scheduler.running if each.request is request)
        self._scheduler.remove(sequence)
        self._forget_cache()
        reason = "the model's output is not a number; try a lower strength or --precision float32"
        sequence.deliver(Update([], failure=reason))

    def _forget_cache(self) -> None:
        self._scheduler.forget_cache()
        self._runner.forget_cache()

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
        batch = Batch.of(chunks, self.rule, self._sites.depth)
        output = self._runner.forward(chunks, batch)
        batch.hand_out(output, chunks)
        return [
            (chunk.sequence, chunk.sequence.advance(chunk, tokens, self.stop_tokens))
            for chunk, tokens in zip(chunks, choose_tokens(chunks, output.logits), strict=True)
        ]
