"""The engine's loop, on a thread of its own, since a step would stall every connection."""

import asyncio
import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import islice

from ..engine.protocol import Engine, Request, Update
from .errors import ApiError

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Ticket:
    request: Request
    deliver: Callable[[Update], None]  # called in the event loop


class Worker:
    """The event loop changes what is wanted; between steps, `run` makes the engine follow."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self._engine, self._capacity = engine, engine.max_batch + max_queue
        self._wanted: dict[Ticket, None] = {}  # in order of arrival
        self._changed = threading.Condition()
        self._stopped = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._handles: dict[Ticket, Hashable] = {}
        self._outbox: list[tuple[Ticket, Update]] = []

    @property
    def running(self) -> int:
        return min(len(self._wanted), self._engine.max_batch)

    @property
    def queued(self) -> int:
        return len(self._wanted) - self.running

    def check_room(self, count: int) -> None:
        if count > self._capacity:
            raise ApiError(400, f"n: this server holds at most {self._capacity} responses", "n")
        if len(self._wanted) + count > self._capacity:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full")

    def submit(self, tickets: list[Ticket]) -> None:
        self._loop = asyncio.get_running_loop()
        with self._changed:
            self.check_room(len(tickets))
            self._wanted |= dict.fromkeys(tickets)
            self._changed.notify()

    def cancel(self, ticket: Ticket) -> None:
        with self._changed:
            self._wanted.pop(ticket, None)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stopped or self._wanted or self._handles)
                batch = list(islice(self._wanted, self._engine.max_batch))
            if self._stopped:
                return
            self._step(batch)
            updates, self._outbox = self._outbox, []
            for ticket, update in updates:
                if update.finish_reason or update.failure:
                    self.cancel(ticket)
            if updates and self._loop and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(_deliver, updates)  # one wake-up for the whole step

    def _step(self, batch: list[Ticket]) -> None:
        for ticket in self._handles.keys() - batch:
            self._engine.cancel(self._handles.pop(ticket))
        try:
            for ticket in batch:
                if ticket not in self._handles:
                    receive = partial(self._receive, ticket)
                    self._handles[ticket] = self._engine.submit(ticket.request, receive)
            self._engine.step()
        except Exception:
            _log.exception("the engine failed")
            culprit = self._engine.culprit()
            # If each can run alone, they are too many together, and the newest makes room.
            for ticket in [t for t in batch if self._handles.get(t) is culprit][:1] or batch[-1:]:
                self._receive(ticket, Update([], failure="the engine failed on this request"))

    def _receive(self, ticket: Ticket, update: Update) -> None:
        self._outbox.append((ticket, update))


def _deliver(updates: list[tuple[Ticket, Update]]) -> None:
    for ticket, update in updates:
        ticket.deliver(update)
