"""The reflection direction, and its file."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..errors import ReflctrlError, first_line
from ..files import write_atomically
from ..options import SITES, ReadAt
from .control import Control
from .gate import Gate
from .identity import Identity
from .layers import shape_of

FORMAT_VERSION = 3
_BUNDLED = Path(__file__).parents[1] / "directions"
_OPTIONAL = {"sentence", "gate"}  # tensors
_RECORDS = ("model", "fit", "probe", "gate", "efforts", "tuning")  # in the checksum's order


@dataclass(frozen=True)
class Probe:
    """A logistic regression from `Direction.cosines` to the chance that an answer is right."""

    weights: tuple[float, ...]
    bias: float


@dataclass(frozen=True, eq=False)
class Direction:
    """Mean sublayer output at reflection steps minus that at other steps.

    Attributes:
        attn, mlp: float32 `[layers, hidden]`.
        model: The model it was fitted on. Without one, it is checked by shape alone.
        fit: How it was fitted, as JSON values.
        probe: Gives responses their confidence.
        sentence: The same difference at the ends of sentences, `[site, layer, hidden]`.
        gate: Reads how settled the answer is.
        efforts: What each tuned level of effort does.
        tuning: How the gate and the levels were made, and what they measured, as JSON values.
    """

    attn: Tensor = field(repr=False)
    mlp: Tensor = field(repr=False)
    model: Identity | None = field(default=None, repr=False)
    fit: dict[str, Any] = field(default_factory=dict)
    probe: Probe | None = field(default=None, repr=False)
    sentence: Tensor | None = field(default=None, repr=False)
    gate: Gate | None = field(default=None, repr=False)
    efforts: Mapping[str, Control] = field(default_factory=dict, repr=False)
    tuning: dict[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for name, given in self._tensors().items():
            tensor = torch.as_tensor(given).detach().to("cpu", torch.float32)
            if not tensor.isfinite().all():
                raise ReflctrlError(f"the direction's {name} holds values that are not finite")
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            value = replace(self.gate, weights=tensor) if self.gate and name == "gate" else tensor
            object.__setattr__(self, name, value)
        if self.attn.ndim != 2 or self.attn.shape != self.mlp.shape:
            raise ReflctrlError(
                "attn and mlp must both be [layers, hidden], "
                f"not {list(self.attn.shape)} and {list(self.mlp.shape)}"
            )
        if self.probe and len(self.probe.weights) != len(SITES) * len(self.attn):
            raise ReflctrlError("the probe must have a weight for each site of each layer")
        if self.sentence is not None and self.sentence.shape != (len(SITES), *self.attn.shape):
            raise ReflctrlError("sentence must be [site, layers, hidden], as attn and mlp stacked")
        layers, hidden = self.attn.shape
        gate = self.gate
        if gate and (gate.weights.shape != (hidden,) or not 1 <= gate.depth <= layers):
            raise ReflctrlError(f"a gate has {hidden} weights, and a depth from 1 to {layers}")

    @property
    def read_at(self) -> ReadAt:
        return self.fit.get("read_at", "delimiter")

    @property
    def vectors(self) -> Tensor:
        """`[site, layer, hidden]`"""
        return torch.stack([self.attn, self.mlp])

    @property
    def kinds(self) -> list[Tensor]:
        """The vectors for steps, and then any for sentences."""
        return [self.vectors] if self.sentence is None else [self.vectors, self.sentence]

    def cosines(self, outputs: Tensor) -> Tensor:
        """Of each site's output, `[site, layer, hidden]`, with its direction, in one row."""
        return torch.cosine_similarity(outputs, self.vectors, dim=-1).flatten()

    def confidence(self, outputs: Tensor) -> float | None:
        """From the sites' outputs at the tag that closes the thinking."""
        if self.probe is None:
            return None
        logit = self.cosines(outputs) @ torch.tensor(self.probe.weights) + self.probe.bias
        return float(logit.sigmoid())

    def save(self, path: str | Path) -> None:
        optional = {
            "model": self.model and asdict(self.model),
            "probe": self.probe and asdict(self.probe),
            "gate": self.gate and {"depth": self.gate.depth, "bias": self.gate.bias},
            "efforts": {name: asdict(control) for name, control in self.efforts.items()},
            "tuning": self.tuning,
        }
        metadata = {"format_version": str(FORMAT_VERSION), "fit": json.dumps(self.fit)}
        metadata |= {name: json.dumps(value) for name, value in optional.items() if value}
        metadata["crc32"] = self._checksum(metadata)
        write_atomically(Path(path), save(self._tensors(), metadata))

    @classmethod
    def load(cls, path: str | Path) -> "Direction":
        if not Path(path).is_file():
            raise ReflctrlError(f"there is no direction file {path}")
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                version = int(metadata.get("format_version", FORMAT_VERSION))
                if version > FORMAT_VERSION:
                    raise ValueError(f"its format is version {version}; upgrade reflctrl")
                attn, mlp = map(file.get_tensor, SITES)
                tensors = {name: file.get_tensor(name) for name in {*file.keys()} & _OPTIONAL}
            stored = {name: json.loads(metadata.get(name, "{}")) for name in _RECORDS}
            model, probe, gate = stored["model"], stored["probe"], stored["gate"]
            direction = cls(
                attn,
                mlp,
                Identity(**model) if model else None,
                stored["fit"],
                Probe(tuple(probe["weights"]), probe["bias"]) if probe else None,
                tensors.get("sentence"),
                Gate(int(gate["depth"]), tensors["gate"], float(gate["bias"])) if gate else None,
                {name: Control(**fields) for name, fields in stored["efforts"].items()},
                stored["tuning"],
            )
            if "crc32" in metadata and metadata["crc32"] != direction._checksum(metadata):
                raise ValueError("it is damaged (its contents do not match their checksum)")
        except (SafetensorError, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise ReflctrlError(
                f"cannot read {path} as a direction file: {first_line(error)}"
            ) from error
        return direction

    @classmethod
    def bundled_for(cls, model: Any) -> "Direction | None":
        """The direction that ships with reflctrl for these weights, if there is one."""
        identity = Identity.of(model)
        shipped = map(cls.load, sorted(_BUNDLED.glob("*.safetensors")))
        return next((d for d in shipped if d.model and d.model.matches(identity)), None)

    def suiting(self, model: Any, allow_other_model: bool = False) -> "Direction":
        """Itself, once it is clear that it suits `model`."""
        self.check(Identity.of(model), shape_of(model), allow_other_model)
        return self

    def check(
        self, identity: Identity, shape: tuple[int, int], allow_other_model: bool = False
    ) -> None:
        origin = f"was fitted on {self.model.name} and " if self.model else ""
        if self.attn.shape != shape:
            raise ReflctrlError(
                f"the direction {origin}has [layers, hidden] = {list(self.attn.shape)}, "
                f"but {identity.name} has {list(shape)}; fit one for it with `reflctrl fit`"
            )
        if self.model and not allow_other_model and not self.model.matches(identity):
            raise ReflctrlError(
                f"the direction {origin}the weights of {identity.name} differ; fit one with "
                "`reflctrl fit`, or pass --allow-other-model (in Python, allow_other_model=True)"
            )

    def _tensors(self) -> dict[str, Tensor]:
        optional = {"sentence": self.sentence, "gate": self.gate.weights if self.gate else None}
        present = {name: tensor for name, tensor in optional.items() if tensor is not None}
        return {"attn": self.attn, "mlp": self.mlp, **present}

    def _checksum(self, metadata: dict[str, str]) -> str:
        text = "".join(metadata.get(name, "") for name in _RECORDS)
        tensors = (tensor.numpy().tobytes() for tensor in self._tensors().values())
        return str(zlib.crc32(b"".join([*tensors, text.encode()])))
