"""Running many requests through an engine."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice

from ..errors import ReflctrlError
from .protocol import Engine, Request, Update


class Job:
    """Runs requests, yielding `(index, update)`. Leaving the loop cancels what is unfinished."""

    def __init__(self, engine: Engine, requests: Iterable[Request]) -> None:
        self._engine = engine
        self._requests = enumerate(requests)
        self._running: dict[int, tuple[Request, Hashable]] = {}
        self._inbox: deque[tuple[int, Request, Update]] = deque()

    def cancel(self, index: int) -> None:
        if index in self._running:
            self._engine.cancel(self._running.pop(index)[1])

    def put(self, index: int, request: Request) -> None:
        """Run a request under `index`, in place of any that is there."""
        self.cancel(index)
        handle = self._engine.submit(request, lambda new: self._inbox.append((index, request, new)))
        self._running[index] = request, handle

    def __iter__(self) -> Iterator[tuple[int, Update]]:
        try:
            while self._top_up():
                if not self._inbox:
                    self._engine.step()
                while self._inbox:
                    index, request, update = self._inbox.popleft()
                    if index in self._running and self._running[index][0] is request:
                        if update.failure:
                            raise ReflctrlError(update.failure)
                        if update.finish_reason:
                            del self._running[index]
                        yield index, update
        finally:
            for index in list(self._running):
                self.cancel(index)

    def _top_up(self) -> bool:
        """Requests are drawn as places come free, so memory does not grow with their number."""
        for index, request in islice(self._requests, self._engine.max_batch - len(self._running)):
            self.put(index, request)
        return bool(self._running)
