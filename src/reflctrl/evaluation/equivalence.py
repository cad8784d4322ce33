"""math-verify, in a process of its own.

An answer such as a tower of powers can take for ever to evaluate. math-verify's own time limit
needs the main thread, while a process can be ended from anywhere.
"""

import atexit
import cmath
import faulthandler
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

_SECONDS = 4

_lock = threading.Lock()
_workers: dict[int, subprocess.Popen[str]] = {}  # by process, since a fork must not share one


@lru_cache(maxsize=4096)
def equivalent(gold: str, answer: str) -> bool:
    """False also if that cannot be decided in time."""
    with _lock:
        worker = _workers.pop(os.getpid(), None)
        if worker is None or worker.poll() is not None:
            worker = _start()
        assert worker.stdin and worker.stdout
        print(json.dumps([gold, answer]), file=worker.stdin, flush=True)
        if verdict := worker.stdout.readline():
            _workers[os.getpid()] = worker
        else:
            worker.communicate()
    return verdict == "True\n"


def _start() -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    # Its own session keeps Ctrl-C from ending it, which would pass for a wrong answer.
    worker = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, text=True, start_new_session=True
    )
    assert worker.stdout
    if not worker.stdout.readline():
        raise RuntimeError("math-verify did not start; its error is above")
    return worker


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with worker:
            worker.kill()


def _serve() -> None:
    from math_verify import parse, verify

    def compare(gold: str, answer: str) -> bool:
        parsed = [parse(text, parsing_timeout=None) for text in (gold, answer)]
        if not verify(*parsed, timeout_seconds=None):
            return False
        # It rounds to six places, which makes all tiny numbers equal.
        with suppress(TypeError, ValueError, ArithmeticError):
            a, b = (complex(each[0]) for each in parsed)
            return max(abs(a), abs(b)) > 1e-3 or cmath.isclose(a, b, rel_tol=1e-3)
        return True

    with open(os.devnull, "w") as nowhere, suppress(BrokenPipeError):  # noqa: PTH123
        replies, sys.stdout, sys.stderr = sys.stdout, nowhere, nowhere
        # The first comparison builds the parser, which should not count against an answer.
        print(compare("$x+x$", "$2x$"), file=replies, flush=True)
        for line in sys.stdin:
            faulthandler.dump_traceback_later(_SECONDS, exit=True, file=nowhere)
            verdict = compare(*json.loads(line))
            faulthandler.cancel_dump_traceback_later()
            print(verdict, file=replies, flush=True)


if __name__ == "__main__":
    _serve()
