"""One request's choices on their way through the worker."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from ..engine.protocol import Update
from .choice import Choice, Delta
from .errors import ApiError
from .metrics import Metrics
from .worker import Ticket, Worker


class Usage(NamedTuple):
    prompt: int
    generated: int
    details: dict[str, Any]


class Generation:
    """Entering queues the choices, and leaving frees their places, however the request ended."""

    def __init__(self, model: str, choices: list[Choice], worker: Worker, metrics: Metrics) -> None:
        self.model, self.choices = model, choices
        self.id, self.created = secrets.token_hex(12), int(time.time())
        self._worker, self._metrics, self._start = worker, metrics, time.monotonic()
        self._updates: asyncio.Queue[tuple[int, Update]] = asyncio.Queue()
        self._tickets = [
            Ticket(choice.request, partial(_put, self._updates, index))
            for index, choice in enumerate(choices)
        ]

    def __enter__(self) -> "Generation":
        self._worker.submit(self._tickets)
        return self

    def __exit__(self, *_: object) -> None:
        for ticket in self._tickets:
            self._worker.cancel(ticket)
        usage = self.usage()
        self._metrics.count_tokens(usage.prompt, usage.details["reasoning_tokens"], usage.generated)

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        first = True
        while not all(choice.finish_reason for choice in self.choices):
            index, update = await self._updates.get()
            if (choice := self.choices[index]).finish_reason:
                continue  # a stop string ended it, and the engine had not heard yet
            if update.failure:
                raise ApiError(500, update.failure, code="server_error")
            if first:
                first = False
                self._metrics.first_token.observe(time.monotonic() - self._start)
            delta = choice.take(update)
            if choice.finish_reason:
                self._worker.cancel(self._tickets[index])
            yield index, delta
        self._metrics.duration.observe(time.monotonic() - self._start)

    def usage(self) -> Usage:
        responses = [choice.transcript.response() for choice in self.choices]
        confidences = [each.confidence for each in responses if each.confidence is not None]
        details = {
            "reasoning_tokens": sum(each.thinking_tokens for each in responses),
            "reflection_steps": sum(each.reflection_steps for each in responses),
            "confidence": fmean(confidences) if confidences else None,
        }
        generated = sum(each.thinking_tokens + each.answer_tokens for each in responses)
        return Usage(len(self.choices[0].request.prompt), generated, details)


def _put(queue: asyncio.Queue[tuple[int, Update]], index: int, update: Update) -> None:
    queue.put_nowait((index, update))
