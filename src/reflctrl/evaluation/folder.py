"""A run folder: what was asked, and each response as it finishes. See docs/evaluation.md."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from ..errors import ReflctrlError, first_line
from ..files import make_folder, write_atomically, writing

FORMAT_VERSION = 1
MANIFEST, PROBE_SCORES = "run.json", "probe-scores.json"
_RESULTS, _TRACES, _READINGS = "results.jsonl", "traces.jsonl", "readings.jsonl"
_TYPES = {"cosines": "<f4", "state": "<f2"}  # of a reading's parts


class Key(NamedTuple):
    question: str
    control: str
    sample: int


@dataclass(frozen=True)
class Result:
    correct: bool
    given: str | None
    thinking_tokens: int
    total_tokens: int
    steps: int
    reflection_steps: int
    reflection_share: float  # of the thinking's characters
    cut_off: bool
    confidence: float | None = None


class Reading(NamedTuple):
    """At the tag that closes the thinking."""

    cosines: np.ndarray  # of each site's output with its direction
    state: np.ndarray  # the sum of all sites' outputs


@dataclass
class Manifest:
    settings: dict[str, Any]  # all that decides a response, besides its question and control
    data: dict[str, Any]  # the name, size and digest of the whole dataset
    questions: dict[str, dict[str, Any]]  # row and gold, by id
    jobs: list[dict[str, Any]]  # questions in order, controls, samples

    def conflict(self, other: "Manifest") -> str | None:
        """Why their responses cannot be compared. A direction counts only if both have one."""
        for name, value in self.settings.items():
            if (theirs := other.settings.get(name, value)) != value and name != "model":
                return f"{name} is {value} in one and {theirs} in the other"
        for identifier, question in self.questions.items():
            if (gold := other.questions.get(identifier, question)["gold"]) != question["gold"]:
                return (
                    f"the answer in row {question['row']} is {question['gold']!r} in one and "
                    f"{gold!r} in the other"
                )
        return None

    def joined(self, other: "Manifest") -> "Manifest":
        jobs = self.jobs + [job for job in other.jobs if job not in self.jobs]
        settings, questions = other.settings | self.settings, self.questions | other.questions
        return Manifest(settings, other.data, questions, jobs)


class RunFolder:
    """Results are kept apart from the texts, so that they can be shared and resumed without."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def manifest(self) -> Manifest | None:
        if not (file := self.path / MANIFEST).exists():
            return None
        fields = read_versioned(file)
        with _reading(file):
            return Manifest(**fields)

    def results(self) -> dict[Key, Result]:
        with _reading(self.path / _RESULTS):
            return {key: Result(**fields) for key, fields in self._lines(_RESULTS)}

    def traces(self) -> Iterator[tuple[Key, dict[str, str]]]:
        """If a key comes twice, the last is the one that has a result."""
        with _reading(self.path / _TRACES):
            yield from self._lines(_TRACES)

    def readings(self) -> dict[Key, Reading]:
        with _reading(self.path / _READINGS):
            return {
                key: Reading(*(np.frombuffer(b64decode(line[n]), t) for n, t in _TYPES.items()))
                for key, line in self._lines(_READINGS)
            }

    @contextmanager
    def locked(self) -> Iterator["RunFolder"]:
        """Take the folder for writing, and drop a line that an interruption left unfinished."""
        lock = FileLock(self.path / ".lock", timeout=0)
        make_folder(self.path)
        with writing(self.path):
            try:
                lock.acquire()
            except Timeout as error:
                raise ReflctrlError(f"another run is writing to {self.path}") from error
        try:
            for file in map(self.path.joinpath, (_RESULTS, _TRACES, _READINGS)):
                if file.exists():
                    with writing(file), file.open("r+b") as lines:
                        lines.truncate(sum(len(line) for line in lines if line.endswith(b"\n")))
            yield self
        finally:
            lock.release()

    def check_ours(self) -> None:
        """Refuse a folder whose files a run would overwrite."""
        if not self.path.exists() or (self.path / MANIFEST).exists():
            return
        if not self.path.is_dir() or any(self.path.glob("[!.]*")):
            raise ReflctrlError(
                f"{self.path} is neither a run folder nor empty; choose another --out"
            )

    def save(self, manifest: Manifest) -> None:
        fields = {"format_version": FORMAT_VERSION, **asdict(manifest)}
        lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
        write_atomically(self.path / MANIFEST, ("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def add(self, key: Key, result: Result, texts: dict[str, str], reading: Reading | None) -> None:
        self._append(_TRACES, key, texts)
        if reading:
            # The largest activations of some models would overflow 16 bits.
            parts = {name: part.clip(-6e4, 6e4) for name, part in reading._asdict().items()}
            encoded = {
                n: b64encode(parts[n].astype(t).tobytes()).decode() for n, t in _TYPES.items()
            }
            self._append(_READINGS, key, encoded)
        self._append(_RESULTS, key, asdict(result))  # last, because it marks the response as done

    def _append(self, name: str, key: Key, fields: dict[str, Any]) -> None:
        with writing(self.path / name), (self.path / name).open("ab") as file:
            file.write(json.dumps(key._asdict() | fields, separators=(",", ":")).encode() + b"\n")

    def _lines(self, name: str) -> Iterator[tuple[Key, dict[str, Any]]]:
        if (self.path / name).exists():
            with (self.path / name).open("rb") as lines:
                for number, line in enumerate(lines, 1):
                    if line.endswith(b"\n"):
                        try:
                            fields = json.loads(line)
                        except ValueError as error:
                            raise ValueError(f"line {number} is damaged; delete it") from error
                        yield Key(*map(fields.pop, Key._fields)), fields


def read_versioned(path: Path) -> dict[str, Any]:
    with _reading(path):
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format_version")) > FORMAT_VERSION:
            raise ValueError(f"its format is version {version}; upgrade reflctrl")
        return fields


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise ReflctrlError(f"cannot read {path}: {first_line(error)}") from error
