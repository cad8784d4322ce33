"""Timing reflctrl's commands, and keeping a table of named figures."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from records import append, read, table


def watch(*arguments: str) -> tuple[float, float, float]:
    """A command's seconds to its first output and to its end, and its peak resident GB.

    Linux counts a process's peak from its parent's, so a smaller one cannot be seen.
    """
    start, command = time.perf_counter(), [sys.executable, "-m", "reflctrl", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        first = time.perf_counter() - start
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return first, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def measure_all(description: str, *measures: Callable[[], dict]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("results", type=Path)
    measure_missing(parser.parse_args().results, *measures)


def measure_missing(path: Path, *measures: Callable[[], dict]) -> None:
    """Take the measures that the results file lacks, and print them all."""
    for measure in measures:
        if all(row["measure"] != measure.__name__ for row in read(path)):
            append(path, {"measure": measure.__name__, "figures": measure()})
    print(table(["Measure", "Result"], [i for row in read(path) for i in row["figures"].items()]))
