"""One request's progress through the engine."""

from collections.abc import Callable, Container
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor

from ...reasoning.transcript import FinishReason
from ...steering.rule import Rule
from ..protocol import Request, Update
from .blocks import BLOCK, block_key

T = TypeVar("T")


class Sequence:
    def __init__(
        self, request: Request, deliver: Callable[[Update], None], rule: Rule, context: int
    ) -> None:
        self.request, self.deliver, self.rule = request, deliver, rule
        self.prompt_length = len(request.prompt)
        self.tokens = [*request.prompt, *request.replay]
        self.max_length = min(len(self.tokens) + request.max_tokens, context)
        # The rule's state after each token. In the prompt only the last is ever consulted.
        state = rule.state_after(request.prompt)
        self.states = [state] * self.prompt_length + rule.follow(state, request.replay)

        self.computed = 0  # tokens whose keys and values are cached; preemption resets it
        self.read = self.prompt_length  # tokens that have had their chance of capture
        self.reported = self.prompt_length
        self.deadline = request.control.deadline
        self.blocks: list[int] = []
        self.published = 0  # of its blocks
        self._keys: list[bytes] = []
        self.own_cache: Any = None  # on the slower path only

    def keys(self) -> list[bytes]:
        """The names of the blocks that it may share. Its last token is computed, for the logits."""
        length = len(self.tokens) if self.request.share else self.prompt_length
        for end in range(BLOCK * (len(self._keys) + 1), length, BLOCK):
            steering = (self.request.control.steering, self.prompt_length)
            origin = (self._keys[-1:], steering if end > self.prompt_length else None)
            self._keys.append(block_key(origin, self.tokens[end - BLOCK : end]))
        return self._keys

    def scout(self, count: int) -> "Sequence":
        """A copy that runs `count` tokens ahead, in cache slots that this will then overwrite."""
        scout = copy(self)
        scout.tokens, scout.states = list(self.tokens), list(self.states)
        scout.blocks, scout._keys = list(self.blocks), list(self._keys)
        scout.max_length = scout.read = len(self.tokens) + count
        return scout

    def advance(self, chunk: "Chunk", sampled: list[int], stops: Container[int]) -> Update:
        """Take in a pass's results, up to the first token that was not guessed."""
        self.computed = chunk.end - chunk.guesses
        finish_reason: FinishReason | None = None
        for token in sampled:
            self.states += self.rule.follow(self.states[-1], [token])
            self.tokens.append(token)
            if token in stops:
                finish_reason = "stop"
                break
            if self.computed == chunk.end or chunk.tokens[self.computed - chunk.start] != token:
                break
            self.computed += 1
        if self.prompt_length + self.deadline >= len(self.tokens):  # if set, then by a wrong guess
            self.deadline = self.request.control.deadline

        known = len(self.tokens) if sampled else self.computed
        if known >= self.max_length:
            finish_reason = finish_reason or "length"
        tokens = self.tokens[self.reported : known]
        activations, settled = self._news(chunk.activations), self._news(chunk.settled)
        streams = self._news(chunk.streams)
        self.read, self.reported = max(self.read, self.computed), max(self.reported, known)
        return Update(tokens, finish_reason, activations, settled, streams)

    def _news(self, readings: dict[int, T]) -> dict[int, T]:
        """By position in the response, without those of wrong guesses or of an earlier pass."""
        return {
            position - self.prompt_length: reading
            for position, reading in readings.items()
            if self.read <= position < self.computed
        }


@dataclass
class Chunk:
    """The tokens of a sequence that one pass feeds in. The last `guesses` are not its own yet."""

    sequence: Sequence
    start: int
    tokens: list[int]
    spare: int = 0  # the guesses that the pass and the cache have room for
    guesses: int = 0
    # What the pass read, by position.
    activations: dict[int, Tensor] = field(default_factory=dict)
    settled: dict[int, float] = field(default_factory=dict)
    streams: dict[int, Tensor] = field(default_factory=dict)

    def add_guesses(self, guesses: list[int]) -> None:
        self.tokens += guesses
        self.guesses = len(guesses)

    def history(self, end: int) -> list[int]:
        """The sequence's tokens before `end`, as they would be if the guesses were right."""
        return self.sequence.tokens[: self.start] + self.tokens[: end - self.start]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def samples(self) -> int:
        """How many of its last positions need logits."""
        sequence = self.sequence
        return self.guesses + 1 if len(sequence.tokens) <= self.end < sequence.max_length else 0

    @cached_property
    def states(self) -> list[int]:
        """The rule's state before the chunk, and after each of its tokens."""
        known, own = self.sequence.states, len(self.tokens) - self.guesses
        states = [known[max(self.start - 1, 0)], *known[self.start : self.start + own]]
        return states + self.sequence.rule.follow(states[-1], self.tokens[own:])
