"""Writing files so that an interruption leaves the old contents or the new, never a mixture."""

import os
import uuid
from pathlib import Path

from .errors import ReflctrlError


def write_atomically(path: Path, contents: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise ReflctrlError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
