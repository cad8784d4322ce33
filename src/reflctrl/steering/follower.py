"""Following the passes of a model that transformers drives, and applying the rule to each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..errors import ReflctrlError
from ..reasoning.phases import START
from . import loops
from .control import Control
from .rule import Rule
from .sites import Sites


def token_ids(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    for tokens in (*args[:1], kwargs.get("input_ids")):
        if tokens is not None:
            return tokens
    raise ReflctrlError("steer() needs input_ids: it cannot find steps in inputs_embeds")


class Follower:
    """Keeps the token and the rule's state at each position that the model has seen."""

    def __init__(self, rule: Rule, sites: Sites, control: Control) -> None:
        self._rule, self._sites, self._control = rule, sites, control
        self._places = torch.as_tensor(control.places(sites.depth), device=rule.device)
        self._tokens = self._states = torch.empty(0, 0)  # [rows, positions]
        self._prompt_lengths = self._deadlines = torch.empty(0, 1)  # [rows, 1]
        self._prompt_width = 0  # inside `generate` only
        self._end = 0  # of the pass that is running

    @contextmanager
    def generating_from(self, prompts: Tensor) -> Iterator[None]:
        self._begin(prompts)
        self._prompt_width = prompts.shape[1]
        self._prompt_lengths.fill_(self._prompt_width)
        try:
            yield
        finally:
            self._prompt_width = 0

    def before(self, _model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tokens = token_ids(args, kwargs).to(self._rule.device)
        caches = [value for value in (*args, *kwargs.values()) if isinstance(value, Cache)]
        self._follow(tokens, int(caches[0].get_seq_length()) if caches else 0)

        control, (states, counts) = self._control, self._latest(tokens.shape[1])
        steered = self._rule.steered(control.where, states, counts > 0).reshape(-1, 1, 1, 1)
        gains, settled_gains = (
            steered * (strength * self._places) if strength else None
            for strength in (control.strength, control.settled_strength)
        )
        self._sites.prepare(gains, settled_gains, control.gated)

    def after(self, _model: Any, _args: Any, output: Any) -> None:
        settled = self._sites.settled
        self._sites.prepare()
        if output is not None and self._control.constrains:
            states, counts = self._latest(output.logits.shape[1])
            self._set_deadlines(output.logits, states, counts, settled)
            due = counts >= self._deadlines
            output.logits = self._rule.constrain(self._control, output.logits, states, due)

    def _follow(self, tokens: Tensor, start: int) -> None:
        self._end = start + tokens.shape[1]
        known = max(start, self._prompt_width)
        if not known:
            self._begin(tokens)
            known = self._end
        elif self._prompt_width and (copies := len(tokens) // len(self._states)) > 1:
            by_row = self._tokens, self._states, self._prompt_lengths, self._deadlines
            self._tokens, self._states, self._prompt_lengths, self._deadlines = (
                each.repeat_interleave(copies, dim=0) for each in by_row
            )
        elif len(tokens) != len(self._states) or known > self._states.shape[1]:
            raise ReflctrlError("this cache was filled outside steer(); fill it inside the block")

        states, new = [self._states[:, :known]], tokens[:, known - start :]
        for column in range(new.shape[1]):
            states.append(self._rule.advance(states[-1][:, -1:], new[:, column, None]))
        self._states = torch.cat(states, dim=1)
        self._tokens = torch.cat([self._tokens[:, :known], new], dim=1)

    def _set_deadlines(
        self, logits: Tensor, states: Tensor, counts: Tensor, settled: Tensor | None
    ) -> None:
        """Bring each row's forward to the first of these positions that ends its thinking."""
        control, rule, width = self._control, self._rule, counts.shape[1]
        ends = torch.zeros_like(counts, dtype=torch.bool)
        if settled is not None:
            settled = settled.view(len(counts), -1)[:, -width:] * rule.gated(states, counts > 0)
            ends = rule.exits(control, logits, states, settled)
        if control.end_loops and self._prompt_width:
            for column, end in enumerate(range(self._end - width + 1, self._end + 1)):
                if loops.is_checked(end - self._prompt_width):
                    ends[:, column] |= loops.is_looping(self._tokens[:, self._prompt_width : end])
        # A position that comes again followed a rejected draft, and is decided anew.
        earlier = self._deadlines.where(self._deadlines < counts[:, :1], control.deadline)
        self._deadlines = earlier.minimum(counts.where(ends, earlier).amin(1, keepdim=True))

    def _begin(self, tokens: Tensor) -> None:
        """Take each row's prompt to end where the template's part of the last turn does."""
        states, lengths = [], []
        for row in tokens.tolist():
            start, length = self._rule.chat.find_turn(row)
            states.append([START] * start + self._rule.follow(START, row[start:]))
            lengths.append([length])
        self._tokens = tokens.to(self._rule.device)
        self._states = torch.tensor(states, device=self._rule.device)
        self._prompt_lengths = torch.tensor(lengths, device=self._rule.device)
        self._deadlines = torch.full_like(self._prompt_lengths, self._control.deadline)

    def _latest(self, count: int) -> tuple[Tensor, Tensor]:
        """The states of the pass's last positions, and the tokens generated up to each."""
        seen = torch.arange(self._end - count, self._end, device=self._rule.device) + 1
        return self._states[:, self._end - count : self._end], seen - self._prompt_lengths
