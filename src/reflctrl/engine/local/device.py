"""Choosing a device, and finding how much memory it has to spare."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ...errors import ReflctrlError

_SHARE = 0.8  # the rest is for activations, and for other programs


def choose_device(name: str | None) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    try:
        device = torch.device(name or present[0])
    except RuntimeError as error:
        raise ReflctrlError(f"unknown device {name!r}; use cpu, cuda, cuda:N or mps") from error
    if (device.index or 0) >= counts.get(device.type, 0):
        raise ReflctrlError(f"there is no device {name}; this machine has {', '.join(present)}")
    return device


def spare_memory(device: torch.device, spoken_for: int) -> int:
    """The bytes that the cache may take, if `spoken_for` of the free ones are needed."""
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    elif device.type == "mps":
        free = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    else:
        free = psutil.virtual_memory().available
        # In a container, the figure above is the host's. The limit reads "max" if there is none.
        with suppress(OSError, ValueError):
            limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
            usage = dict(
                map(str.split, Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
            )
            free = min(free, limit - int(usage["anon"]))
    return int((free - spoken_for) * _SHARE)
