"""The running sums that a direction comes from. Their size does not depend on the data's."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..errors import ReflctrlError, first_line
from ..files import write_atomically
from ..steering.control import default_layers


@dataclass
class StepSums:
    """Activations summed over steps or sentences: the others (index 0) and reflections (1)."""

    totals: Tensor = field(default_factory=lambda: torch.zeros(2, 1, 1, 1, dtype=torch.float64))
    counts: Tensor = field(default_factory=lambda: torch.zeros(2, dtype=torch.long))

    def add(self, activation: Tensor, reflection: bool) -> None:
        self.totals = self.totals.expand(2, *activation.shape).contiguous()
        self.totals[int(reflection)] += activation
        self.counts[int(reflection)] += 1

    def __add__(self, other: "StepSums") -> "StepSums":
        return StepSums(self.totals + other.totals, self.counts + other.counts)

    def difference(self) -> Tensor:
        """`[site, layer, hidden]`"""
        return self.totals[1] / self.counts[1] - self.totals[0] / self.counts[0]


@dataclass
class Progress:
    """The finished traces of a fit. Their steps are split in two halves by the traces' numbers."""

    halves: list[StepSums] = field(default_factory=lambda: [StepSums(), StepSums()])
    finished: list[int] = field(default_factory=list)
    cut_off: int = 0
    sentences: StepSums = field(default_factory=StepSums)

    def add(self, number: int, steps: StepSums, sentences: StepSums, cut_off: bool) -> None:
        self.halves[number % 2] += steps
        self.sentences += sentences
        self.finished.append(number)
        self.cut_off += cut_off

    def agreement(self) -> float | None:
        """The cosine between the halves' directions, over the layers steered by default."""
        if not all(half.counts.all() for half in self.halves):
            return None
        first, second = (half.difference() for half in self.halves)
        layers = list(default_layers(first.shape[1]))
        cosine = torch.cosine_similarity(first[:, layers].flatten(), second[:, layers].flatten(), 0)
        return float(cosine)

    def save(self, path: Path) -> None:
        parts = enumerate([*self.halves, self.sentences])
        tensors = {f"{name}{n}": value for n, sums in parts for name, value in vars(sums).items()}
        metadata = {"finished": json.dumps(self.finished), "cut_off": str(self.cut_off)}
        write_atomically(path, save(tensors, metadata))

    @classmethod
    def load(cls, path: Path) -> "Progress":
        try:
            with safe_open(path, "pt") as file:
                read, metadata = file.get_tensor, file.metadata()
                *halves, sentences = (
                    StepSums(read(f"totals{n}"), read(f"counts{n}")) for n in range(3)
                )
        except (SafetensorError, OSError) as error:
            raise ReflctrlError(
                f"cannot resume from {path} ({first_line(error)}); delete it to start again"
            ) from error
        return cls(halves, json.loads(metadata["finished"]), int(metadata["cut_off"]), sentences)
