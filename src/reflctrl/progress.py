"""How long jobs tell of their progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager

OnProgress = Callable[[int, int], None]  # the responses finished, and the tokens of this call
# Starts a job of so many responses, with so many tokens in each at most.
Progress = Callable[[int, int], AbstractContextManager[OnProgress]]
