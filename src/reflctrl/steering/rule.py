"""The rule: which positions are steered or read, and which tokens are banned or forced.

Each position has a state (see `reasoning.phases`), and every decision is a table look-up on
states, so it needs no history and no device sync. `steer()` and the engines all decide here.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from ..options import Where
from ..reasoning.chat import ChatFormat
from ..reasoning.phases import START, Phase, State, tabulate
from ..reasoning.steps import continues_sentence
from .control import Control

Capture = Literal["sentence-end", "first-token", "closing-tag"]

_NOWAIT = re.compile(
    "[ ,.]?(?:wait|alternatively|hmm|but|however|alternative|another|check|double-check|oh|maybe"
    "|verify|other|again|now|ah|any)[ ,.]?",
    re.IGNORECASE,
)


class Rule:
    def __init__(
        self, chat: ChatFormat, vocab_size: int, device: torch.device | str = "cpu"
    ) -> None:
        self.chat, self.device = chat, device
        # Models pad their vocabulary with ids that have no text.
        self._texts = (chat.texts + [""] * vocab_size)[:vocab_size]
        self._states, self._host_table = tabulate(chat.tags, self._texts)
        self._table = self._on_device(self._host_table)
        self._thinking = self._on_device([state.phase is Phase.THINKING for state in self._states])
        self._delimiter = self._on_device([state.delimiter for state in self._states])
        self._sentence_end = self._on_device([state.sentence_end for state in self._states])
        self._after_newline = self._on_device([state.after_newline for state in self._states])

    def advance(self, states: Tensor, tokens: Tensor) -> Tensor:
        return self._table[states, tokens].long()

    def follow(self, state: int, tokens: Sequence[int]) -> list[int]:
        """The state after each token, for tokens that are on the host."""
        return [state := int(self._host_table[state, token]) for token in tokens]

    def state_after(self, prompt: Sequence[int]) -> int:
        """Only the current turn counts, whatever tags the rest of the prompt holds."""
        start, _ = self.chat.find_turn(prompt)
        return [START, *self.follow(START, prompt[start:])][-1]

    def phase(self, state: int) -> Phase:
        return self._states[state].phase

    def steered(self, where: Where, states: Tensor, generated: Tensor) -> Tensor:
        """Which positions get the direction. `generated` is false in the prompt."""
        if where == "all-token":
            return generated
        return generated & (self._delimiter if where == "step" else self._sentence_end)[states]

    def gated(self, states: Tensor, generated: Tensor) -> Tensor:
        """At which positions the gate is read."""
        return self.steered("sentence", states, generated)

    def captured(self, capture: Capture, before: Tensor, after: Tensor) -> Tensor:
        """Which positions are read, given the states before and after their tokens."""
        if capture == "sentence-end":
            return self._sentence_end[after]
        if capture == "first-token":
            return self._delimiter[before] & self._thinking[after] & ~self._delimiter[after]
        return self._thinking[before] & ~self._thinking[after]

    def exits(self, control: Control, logits: Tensor, states: Tensor, settled: Tensor) -> Tensor:
        """Where the gate's readings end the thinking. `settled` is 0 where it was not read.

        Only the likeliest next token tells a sentence's end from a decimal point.
        """
        likeliest = logits.argmax(-1).to(self.device)
        clean = self._after_newline[states] | ~self._continuing[likeliest]
        return clean & (settled > control.threshold)

    def constrain(self, control: Control, logits: Tensor, states: Tensor, due: Tensor) -> Tensor:
        """Apply the bans, and force the way to the closing tag where the thinking's end is due."""
        thinking = self._thinking[states][..., None].to(logits.device)
        if control.nowait:
            logits = logits.masked_fill(thinking & self._nowait.to(logits.device), -torch.inf)
        if control.ends_thinking:
            closing = self._closing[states][..., None].to(logits.device)
            forced = torch.full_like(logits, -torch.inf).scatter(-1, closing, 0)
            logits = torch.where(thinking & due[..., None].to(logits.device), forced, logits)
        return logits

    def closing_tokens(self, state: int) -> list[int]:
        """All that `constrain` forces from `state` on."""
        tokens: list[int] = []
        while self.phase(state) is Phase.THINKING:
            tokens.append(int(self._closing[state]))
            (state,) = self.follow(state, tokens[-1:])
        return tokens

    def _on_device(self, values: object) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    # Each of these walks the vocabulary, and only some controls need it.
    @cached_property
    def _continuing(self) -> Tensor:
        return self._on_device(list(map(continues_sentence, self._texts)))

    @cached_property
    def _nowait(self) -> Tensor:
        return self._on_device([_NOWAIT.fullmatch(text) is not None for text in self._texts])

    @cached_property
    def _closing(self) -> Tensor:
        ids = {text: token for token, text in enumerate(self._texts)}
        return self._on_device([self._closing_token(state, ids) for state in self._states])

    def _closing_token(self, state: State, ids: dict[str, int]) -> int:
        """The next token on the way from `state` to a closing tag on a line of its own."""
        if not state.partial_tag and not state.after_newline and "\n" in ids:
            return ids["\n"]
        thinking = state.phase is Phase.THINKING
        rest = self.chat.tags.close.removeprefix(state.partial_tag if thinking else "")
        starts = (rest[:length] for length in range(len(rest), 0, -1))
        return next((ids[start] for start in starts if start in ids), self.chat.encode(rest)[0])
