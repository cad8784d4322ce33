"""Steering a transformers model that the user runs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import Any
from weakref import WeakSet

from transformers import PreTrainedModel

from ..errors import ReflctrlError
from ..options import Effort
from ..reasoning.chat import ChatFormat
from ..reasoning.tags import Tags
from .control import Control
from .direction import Direction
from .efforts import check_control, control_for
from .follower import Follower, token_ids
from .rule import Rule
from .sites import Sites, places_in

_being_steered: WeakSet[PreTrainedModel] = WeakSet()


@contextmanager
def steer(
    model: Any,
    tokenizer: Any,
    direction: Direction | None = None,
    strength: float | None = None,
    *,
    effort: Effort | None = None,
    layers: Collection[int] | None = None,
    control: Control | None = None,
    tags: Tags | None = None,
    allow_other_model: bool = False,
) -> Iterator[None]:
    """Steer `model.generate(...)` and `model(...)` for the length of a `with` block.

    `strength` and `layers` override those of `control`, which holds the other settings. An
    `effort` stands for a whole control. Without a `direction`, the bundled one is used.
    """
    if not isinstance(model, PreTrainedModel):
        raise ReflctrlError(
            f"steer() takes a transformers model, not {type(model).__name__}; pass the model "
            "inside the wrapper (for PEFT, model.get_base_model())"
        )
    if model in _being_steered:
        raise ReflctrlError("this model is already inside steer()")
    direction = direction or Direction.bundled_for(model)
    control = control_for(direction, model.name_or_path, effort, strength, control)
    control = control.overridden(layers=layers)
    if not control.think:
        raise ReflctrlError("steer() does not write the prompt; turn thinking off in the template")
    sites = Sites(model, direction and direction.suiting(model, allow_other_model))
    check_control(control, direction, model.name_or_path, sites.depth)
    vocab_size = model.config.get_text_config().vocab_size
    edits = len(tokenizer), tokenizer.pad_token_id, str(tokenizer.chat_template)
    follower = Follower(_rule(tokenizer, edits, tags, vocab_size, model.device), sites, control)
    with (
        sites.attached(places_in(control.places(sites.depth))),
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
def _announcing_prompts(model: Any, follower: Follower) -> Iterator[None]:
    """Only `generate` knows where a prompt ends, so it is wrapped to tell the follower."""
    original, patched_before = model.generate, "generate" in vars(model)

    @wraps(original)
    def generate(
        inputs: Any = None, generation_config: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        beams = kwargs.get("num_beams") or getattr(generation_config, "num_beams", None)
        if (beams or model.generation_config.num_beams or 1) > 1:
            raise ReflctrlError("steer() does not support beam search; pass num_beams=1")
        with follower.generating_from(token_ids((inputs,), kwargs)):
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
