"""The reflection direction, and its file."""

import json
import shlex
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..errors import ReflctrlError, first_line
from ..files import write_atomically
from ..options import SITES, ReadAt
from .identity import Identity
from .sites import shape_of

FORMAT_VERSION = 2
_BUNDLED = Path(__file__).parents[1] / "directions"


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
    """

    attn: Tensor = field(repr=False)
    mlp: Tensor = field(repr=False)
    model: Identity | None = field(default=None, repr=False)
    fit: dict[str, Any] = field(default_factory=dict)
    probe: Probe | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for site in SITES:
            tensor = torch.as_tensor(getattr(self, site)).detach().to("cpu", torch.float32)
            if not tensor.isfinite().all():
                raise ReflctrlError(f"the direction's {site} holds values that are not finite")
            object.__setattr__(self, site, tensor.clone(memory_format=torch.contiguous_format))
        if self.attn.ndim != 2 or self.attn.shape != self.mlp.shape:
            raise ReflctrlError(
                "attn and mlp must both be [layers, hidden], "
                f"not {list(self.attn.shape)} and {list(self.mlp.shape)}"
            )
        if self.probe and len(self.probe.weights) != len(SITES) * len(self.attn):
            raise ReflctrlError("the probe must have a weight for each site of each layer")

    @property
    def read_at(self) -> ReadAt:
        return self.fit.get("read_at", "delimiter")

    @property
    def vectors(self) -> Tensor:
        """`[site, layer, hidden]`"""
        return torch.stack([self.attn, self.mlp])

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
        metadata = {"format_version": str(FORMAT_VERSION), "fit": json.dumps(self.fit)}
        if self.model:
            metadata["model"] = json.dumps(asdict(self.model))
        if self.probe:
            metadata["probe"] = json.dumps(asdict(self.probe))
        metadata["crc32"] = self._checksum(metadata)
        write_atomically(Path(path), save({"attn": self.attn, "mlp": self.mlp}, metadata))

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
            model = Identity(**json.loads(metadata["model"])) if "model" in metadata else None
            fields = json.loads(metadata.get("probe", "null"))
            probe = fields and Probe(tuple(fields["weights"]), fields["bias"])
            direction = cls(attn, mlp, model, json.loads(metadata.get("fit", "{}")), probe)
            if "crc32" in metadata and metadata["crc32"] != direction._checksum(metadata):
                raise ValueError("it is damaged (its contents do not match their checksum)")
        except (SafetensorError, OSError, ValueError, TypeError, KeyError) as error:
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

    def vectors_for(self, model: Any, allow_other_model: bool = False) -> Tensor:
        """`[site, layer, hidden]`, once it is clear that the direction suits `model`."""
        self.check(Identity.of(model), shape_of(model), allow_other_model)
        return self.vectors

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

    def _checksum(self, metadata: dict[str, str]) -> str:
        text = "".join(metadata.get(name, "") for name in ("model", "fit", "probe"))
        parts = self.attn.numpy().tobytes(), self.mlp.numpy().tobytes(), text.encode()
        return str(zlib.crc32(b"".join(parts)))


def missing_direction(model_name: str | None) -> ReflctrlError:
    return ReflctrlError(
        f"there is no direction for {model_name or 'this model'}; fit one with `reflctrl fit "
        f"--model {shlex.quote(model_name or 'MODEL')} --out direction.safetensors`, then pass "
        "--direction direction.safetensors (in Python, direction=)"
    )
