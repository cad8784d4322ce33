"""Progress and time left, on stderr."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LOG_EVERY = 30  # seconds between lines, where there is no terminal to redraw
_TYPICAL_TOKENS = 1000


@contextmanager
def trace_progress(total: int, max_tokens: int) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the traces finished and the tokens run."""
    console = Console(stderr=True)
    columns = BarColumn(20), TextColumn("{task.description}")
    started = logged = time.monotonic()
    resumed: int | None = None

    def update(finished: int, tokens: int) -> None:
        nonlocal resumed, logged
        if resumed is None:
            resumed = finished
            if resumed:
                console.print(f"Resuming after {resumed} of {total} traces", highlight=False)
        if not tokens:
            return
        now = time.monotonic()
        rate = tokens / (now - started)
        # A batch's traces all finish late, so their count alone says little. Each unfinished one
        # is taken to need as many tokens as this run has spent per finished one, within bounds.
        unfinished, ended = total - finished, finished - resumed
        each = min((tokens + _TYPICAL_TOKENS) / (ended + 1), _TYPICAL_TOKENS, max_tokens)
        left = max((total - resumed) * each - tokens, unfinished * min(each, tokens / total) / 2)
        line = (
            f"{finished}/{total} traces, {tokens:,} tokens at {rate:.0f} a second, "
            f"about {timedelta(seconds=round(left / rate))} left"
        )
        bar.update(task, completed=finished, description=line)
        if not console.is_terminal and now - logged >= _LOG_EVERY:
            logged = now
            console.print(line, highlight=False, soft_wrap=True)

    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=total)
        yield update
