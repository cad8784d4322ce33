"""Progress and time left, on stderr."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ..options import DEFAULT_MAX_BATCH
from ..progress import OnProgress

_WINDOW = 30  # seconds: of the rate, and between lines where there is no terminal to redraw
_TYPICAL_TOKENS = 1000


def tokens_left(total: int, finished: int, tokens: int, max_tokens: int) -> float:
    """Those under way count as half done. Until some have finished, a typical length must do."""
    done = finished + min(total - finished, DEFAULT_MAX_BATCH) / 2
    mean = tokens / max(done, 1)
    if finished < min(total, DEFAULT_MAX_BATCH) / 2:
        mean = max(mean, _TYPICAL_TOKENS)
    return min(total * mean - tokens, total * max_tokens - tokens)


@contextmanager
def show_progress(total: int, max_tokens: int) -> Iterator[OnProgress]:
    """Yields a function to call with the responses finished and the tokens run."""
    console = Console(stderr=True, highlight=False)
    logged = time.monotonic()
    recent = deque([(logged, 0)])
    resumed = 0

    def update(finished: int, tokens: int) -> None:
        nonlocal resumed, logged
        if not tokens:
            if resumed := finished:
                console.print(f"Resuming after {finished} of {total} responses")
            return
        now = time.monotonic()
        recent.append((now, tokens))
        while len(recent) > 2 and now - recent[1][0] > _WINDOW:
            recent.popleft()
        rate = max(tokens - recent[0][1], 1) / max(now - recent[0][0], 1e-3)
        left = tokens_left(total - resumed, finished - resumed, tokens, max_tokens) / rate
        line = (
            f"{finished}/{total} responses, {tokens:,} tokens at {rate:.0f} a second, "
            f"about {timedelta(seconds=round(left))} left"
        )
        bar.update(task, completed=finished, description=line)
        if not console.is_terminal and (now - logged >= _WINDOW or finished == total):
            logged = now
            console.print(line, soft_wrap=True)

    columns = BarColumn(10), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("starting", total=total)
    with bar:
        yield update
