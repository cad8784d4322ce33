"""The work folder of a tuning: each result in a file that is named after all that decides it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ...errors import ReflctrlError, first_line
from ...files import make_folder, write_atomically


class Store:
    """Holds JSON values and dictionaries of arrays. Without a folder, it holds nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        if folder:
            make_folder(folder)

    def path(self, name: str) -> Path | None:
        return self._folder and self._folder / f"{name}.safetensors"

    def __contains__(self, name: str) -> bool:
        return (path := self.path(name)) is not None and path.exists()

    def __getitem__(self, name: str) -> Any:
        try:
            with safe_open(self.path(name), "np") as file:
                arrays = {key: file.get_tensor(key) for key in file.offset_keys()}
                return arrays or json.loads(file.metadata()["value"])
        except (SafetensorError, OSError, ValueError) as error:
            raise ReflctrlError(
                f"cannot resume from {self.path(name)} ({first_line(error)}); delete that file"
            ) from error

    def __setitem__(self, name: str, value: Any) -> None:
        if path := self.path(name):
            parts = value.values() if isinstance(value, dict) else ()
            arrays = any(isinstance(part, np.ndarray) for part in parts)
            write_atomically(
                path, save(value) if arrays else save({}, {"value": json.dumps(value)})
            )
