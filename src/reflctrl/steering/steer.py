"""Steering a transformers model that the user runs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from ..errors import ReflctrlError
from ..reasoning.chat import ChatFormat
from ..reasoning.phases import START
from ..reasoning.tags import Tags
from .control import Control
from .direction import Direction, missing_direction
from .rule import Rule
from .sites import Sites

_being_steered: WeakSet[PreTrainedModel] = WeakSet()


@contextmanager
def steer(
    model: Any,
    tokenizer: Any,
    direction: Direction | None = None,
    strength: float | None = None,
    *,
    layers: Collection[int] | None = None,
    control: Control | None = None,
    tags: Tags | None = None,
    allow_other_model: bool = False,
) -> Iterator[None]:
    """Steer `model.generate(...)` and `model(...)` for the length of a `with` block.

    `strength` and `layers` override those of `control`, which holds the other settings.
    Without a `direction`, the one bundled for the model is used.
    """
    if not isinstance(model, PreTrainedModel):
        raise ReflctrlError(
            f"steer() takes a transformers model, not {type(model).__name__}; pass the model "
            "inside the wrapper (for PEFT, model.get_base_model())"
        )
    if model in _being_steered:
        raise ReflctrlError("this model is already inside steer()")
    control = (control or Control()).overridden(strength=strength, layers=layers)
    if not control.think:
        raise ReflctrlError("steer() does not write the prompt; turn thinking off in the template")
    direction = direction or Direction.bundled_for(model)
    if direction is None and control.strength:
        raise missing_direction(model.name_or_path)
    sites = Sites(model, direction.vectors_for(model, allow_other_model) if direction else None)
    vocab_size = model.config.get_text_config().vocab_size
    edits = len(tokenizer), tokenizer.pad_token_id, str(tokenizer.chat_template)
    follower = _Follower(_rule(tokenizer, edits, tags, vocab_size, model.device), sites, control)
    with (
        sites.attached(),
        model.register_forward_pre_hook(follower.before, with_kwargs=True),
        model.register_forward_hook(follower.after, always_call=True),
        _announcing_prompts(model, follower),
    ):
        yield


@lru_cache(maxsize=4)
def _rule(tokenizer: Any, _edits: Any, tags: Tags | None, vocab_size: int, device: Any) -> Rule:
    """Cached, because reading a vocabulary takes most of a second and `steer` is used in loops.

    `_edits` holds what users change in a tokenizer, so that a change makes a new rule.
    """
    return Rule(ChatFormat(tokenizer, tags), vocab_size, device)


@contextmanager
def _announcing_prompts(model: Any, follower: "_Follower") -> Iterator[None]:
    """Only `generate` knows where a prompt ends, so it is wrapped to tell the follower."""
    original, patched_before = model.generate, "generate" in vars(model)

    @wraps(original)
    def generate(
        inputs: Any = None, generation_config: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        beams = kwargs.get("num_beams") or getattr(generation_config, "num_beams", None)
        if (beams or model.generation_config.num_beams or 1) > 1:
            raise ReflctrlError("steer() does not support beam search; pass num_beams=1")
        with follower.generating_from(_token_ids((inputs,), kwargs)):
            return original(inputs, generation_config, *args, **kwargs)

    model.generate = generate
    _being_steered.add(model)
    try:
        yield
    finally:
        _being_steered.discard(model)
        del model.generate
        if patched_before:
            model.generate = original


def _token_ids(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    for tokens in (*args[:1], kwargs.get("input_ids")):
        if tokens is not None:
            return tokens
    raise ReflctrlError("steer() needs input_ids: it cannot find steps in inputs_embeds")


class _Follower:
    """Keeps the rule's state at each position that the model has seen."""

    def __init__(self, rule: Rule, sites: Sites, control: Control) -> None:
        self._rule, self._sites, self._control = rule, sites, control
        self._gains = torch.as_tensor(control.gains(sites.depth), device=rule.device)
        self._states = torch.empty(0, 0)  # [rows, positions]
        self._prompt_lengths = torch.empty(0, 1)  # [rows, 1]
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
        tokens = _token_ids(args, kwargs).to(self._rule.device)
        caches = [value for value in (*args, *kwargs.values()) if isinstance(value, Cache)]
        start = int(caches[0].get_seq_length()) if caches else 0
        self._end = start + tokens.shape[1]
        known = max(start, self._prompt_width)
        if not known:
            self._begin(tokens)
            known = self._end
        elif self._prompt_width and (copies := len(tokens) // len(self._states)) > 1:
            self._states = self._states.repeat_interleave(copies, dim=0)
            self._prompt_lengths = self._prompt_lengths.repeat_interleave(copies, dim=0)
        elif len(tokens) != len(self._states) or known > self._states.shape[1]:
            raise ReflctrlError("this cache was filled outside steer(); fill it inside the block")

        states = [self._states[:, :known]]
        for position in range(known, self._end):
            states.append(self._rule.advance(states[-1][:, -1:], tokens[:, position - start, None]))
        self._states = torch.cat(states, dim=1)

        if self._control.strength:
            latest, counts = self._latest(tokens.shape[1])
            steered = self._rule.steered(self._control.where, latest, counts > 0)
            self._sites.gains = steered.reshape(-1, 1, 1) * self._gains

    def after(self, _model: Any, _args: Any, output: Any) -> None:
        self._sites.gains = None
        if output is not None and self._control.constrains:
            latest = self._latest(output.logits.shape[1])
            output.logits = self._rule.constrain(self._control, output.logits, *latest)

    def _begin(self, tokens: Tensor) -> None:
        """Take each row's prompt to end where the template's part of the last turn does."""
        states, lengths = [], []
        for row in tokens.tolist():
            start, length = self._rule.chat.find_turn(row)
            states.append([START] * start + self._rule.follow(START, row[start:]))
            lengths.append([length])
        self._states = torch.tensor(states, device=self._rule.device)
        self._prompt_lengths = torch.tensor(lengths, device=self._rule.device)

    def _latest(self, count: int) -> tuple[Tensor, Tensor]:
        """The states of the pass's last positions, and the tokens generated up to each."""
        seen = torch.arange(self._end - count, self._end, device=self._rule.device) + 1
        return self._states[:, self._end - count : self._end], seen - self._prompt_lengths
