"""What the rest of reflctrl may assume of an engine."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from ..errors import ReflctrlError
from ..options import require_count
from ..reasoning.transcript import FinishReason
from ..steering.control import Control
from ..steering.direction import Direction
from ..steering.identity import Identity
from ..steering.rule import Capture, Rule


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.6  # 0 takes the likeliest token
    top_p: float = 0.95
    top_k: int = 0  # 0 is no limit
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0  # taken from the logit of each token that has been generated
    frequency_penalty: float = 0.0  # likewise, for each time

    def __post_init__(self) -> None:
        require_count("top_k", self.top_k, 0)
        for name, valid, limits in (
            ("temperature", 0 <= self.temperature <= 100, "from 0 to 100"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("repetition_penalty", 0 < self.repetition_penalty <= 100, "above 0 and at most 100"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2"),
        ):
            if not valid:
                raise ReflctrlError(f"{name} must be {limits}, not {getattr(self, name)}")


@dataclass(frozen=True)
class Request:
    """`replay` is the start of the response, treated as if the model had generated it.

    `max_tokens` counts the tokens after that. Requests that `share` the cache, and are steered
    alike, do not compute or read again what one of them has generated or replayed.
    """

    prompt: Sequence[int]
    max_tokens: int
    control: Control = field(default_factory=Control)
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    capture: Capture | None = None
    replay: Sequence[int] = ()
    share: bool = False
    keep_streams: bool = False  # what the gate reads, wherever the control has it read


@dataclass(frozen=True)
class Update:
    """A response's next tokens, replayed ones included.

    `activations` are `[site, layer, hidden]`, by position in the response. A token's are known
    once it has been fed back in, so they may come an update later, and never for the last sampled.
    The same holds for the gate's readings, `settled`, and for the `streams` that they are of.
    """

    tokens: list[int]
    finish_reason: FinishReason | None = None
    activations: dict[int, Tensor] = field(default_factory=dict)
    settled: dict[int, float] = field(default_factory=dict)
    streams: dict[int, Tensor] = field(default_factory=dict)
    failure: str | None = None  # why it is the last, if the request could not be finished


class Engine(Protocol):
    rule: Rule
    identity: Identity
    fingerprint: str  # of the weights
    shape: tuple[int, int]  # layers, hidden
    context: int  # the most tokens in a prompt and its response
    precision: str
    sampling: Sampling  # the model's own defaults
    stop_tokens: frozenset[int]
    max_batch: int

    def use(self, direction: Direction) -> None:
        """Steer with it from the next step on."""

    def check(self, request: Request) -> None:
        """Raise `ReflctrlError` if the request cannot be served."""

    def submit(self, request: Request, deliver: Callable[[Update], None]) -> Hashable:
        """Queue a request and return its handle."""

    def cancel(self, handle: Hashable) -> None:
        """Drop a request and free its memory. Harmless once it has finished."""

    def step(self) -> None:
        """Advance the batch, and deliver the updates."""

    def culprit(self) -> Hashable | None:
        """After `step` has raised: the handle of a request that fails even alone, if one does."""
