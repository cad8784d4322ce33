"""One request's progress through the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...steering.rule import Rule
from ..protocol import Request, Update


class Sequence:
    def __init__(
        self, request: Request, deliver: Callable[[Update], None], rule: Rule, context: int
    ) -> None:
        self.request, self.deliver = request, deliver
        self.prompt_length = len(request.prompt)
        self.tokens = [*request.prompt, *request.replay]
        self.max_length = min(len(self.tokens) + request.max_tokens, context)
        # The rule's state after each token. In the prompt only the last is ever consulted.
        state = rule.state_after(request.prompt)
        self.states = [state] * self.prompt_length + rule.follow(state, request.replay)

        self.computed = 0  # tokens whose keys and values are cached; preemption resets it
        self.read = self.prompt_length  # tokens that have had their chance of capture
        self.reported = self.prompt_length
        self.blocks: list[int] = []
        self.prefix_keys: list[bytes] = []
        self.own_cache: Any = None  # on the slower path only


@dataclass
class Chunk:
    """The tokens of a sequence that one pass feeds in. The last `guesses` are not its own yet."""

    sequence: Sequence
    start: int
    tokens: list[int]
    guesses: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def samples(self) -> int:
        """How many of its last positions need logits."""
        sequence = self.sequence
        return self.guesses + 1 if len(sequence.tokens) <= self.end < sequence.max_length else 0
