"""How long jobs tell of their progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

OnProgress = Callable[[int, int], None]  # the responses finished, and the tokens of this call
# Starts a job of so many responses, with so many tokens in each at most.
Progress = Callable[[int, int], AbstractContextManager[OnProgress]]


def no_progress(_total: int, _max_tokens: int) -> AbstractContextManager[OnProgress]:
    return nullcontext(lambda _finished, _tokens: None)
