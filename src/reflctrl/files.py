"""Writing files safely, and naming what they hold."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path

from .errors import ReflctrlError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReflctrlError(f"cannot write {path}: {error.strerror}") from error


def make_folder(path: Path) -> None:
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)


def write_atomically(path: Path, contents: bytes) -> None:
    """An interruption leaves the old contents or the new, never a mixture."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with writing(path):
        try:
            with draft.open("xb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def digest(value: object) -> str:
    """A short name for a JSON value. Run folders store these, so it must never change."""
    return blake2b(json.dumps(value).encode(), digest_size=6).hexdigest()
