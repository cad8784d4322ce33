"""Two ways to run a pass: all chunks at once over the block cache, or one by one."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from ...steering.sites import Sites
from .attention import LayerCache, Scoring
from .batch import Batch, Output
from .cuda.graphs import Graphs
from .sequence import Chunk

# Families whose attention is fully described by what they pass to the attention function. Others
# may hide a window in a mask or keep recurrent state. The tests hold each to transformers' logits.
PAGED_FAMILIES = {
    *("llama", "mistral", "mixtral", "ministral3", "smollm3", "granite", "seed_oss", "gpt_oss"),
    *("qwen2", "qwen3", "qwen3_moe", "glm4", "glm4_moe"),
    *("gemma", "gemma2", "gemma3_text", "olmo2", "olmo3", "exaone4"),
}
# The other kinds of RoPE depend on the longest sequence in the pass.
_FIXED_ROPE = {"default", "linear", "llama3", "yarn"}
# Growing a device's cache copies it and voids the graphs, so it is done in strides.
_GROWTH, _LEAST_GROWTH = 1.15, 128


def can_page(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [value for value in rope.values() if isinstance(value, dict)] or [rope]
    return (
        config.model_type in PAGED_FAMILIES
        and all(each.get("rope_type", "default") in _FIXED_ROPE for each in ropes)
        and not getattr(config, "use_bidirectional_attention", False)
    )


def _paged_attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    scoring = Scoring(options["scaling"], *map(options.get, ("sliding_window", "softcap", "s_aux")))
    flat = (tensor[0].transpose(0, 1) for tensor in (queries, keys, values))
    return options["attend"](module.layer_idx, *flat, scoring)[None], None


AttentionInterface.register("reflctrl", _paged_attention)


def _steered(sites: Sites, batch: Batch, forward: Callable[[], Tensor]) -> Output:
    if all(part is None for part in (batch.read, batch.gated, batch.gains)):
        return Output(forward())
    sites.prepare(batch.gains, batch.settled_gains, batch.gated is not None, batch.read)
    with sites.attached(batch.places):
        logits = forward()
    activations = None if batch.read is None else sites.take_readings()
    at_gate = (
        None if each is None else each[batch.gated] for each in (sites.settled, sites.streams)
    )
    return Output(logits, activations, *at_gate)


class PagedRunner:
    """The fast path: one flat batch with no padding, whatever the chunks' lengths."""

    def __init__(
        self,
        model: Any,
        sites: Sites,
        new_cache: Callable[[Tensor], LayerCache],
        capacity: int,
        graphs: Graphs | None = None,
    ) -> None:
        model.set_attn_implementation("reflctrl")
        self._model, self._sites, self._device = model, sites, model.device
        self._new_cache, self._capacity, self._graphs = new_cache, capacity, graphs
        self._caches: dict[int, LayerCache] = {}
        self._blocks = 0

    def passes(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        return [chunks] if chunks else []

    def forward(self, chunks: list[Chunk], batch: Batch) -> Output:
        if (needed := int(batch.tables.max()) + 1) > self._blocks:
            grown = max(math.ceil(needed * _GROWTH), needed + _LEAST_GROWTH)
            self._resize(min(grown, self._capacity))
        if self._graphs and self._graphs.suit(batch):
            return self._graphs.replay(self._compute, batch)
        return self._compute(batch.to(self._device))

    def forget_cache(self) -> None:
        self._caches.clear()
        self._resize(0)

    def _resize(self, blocks: int) -> None:
        self._blocks = blocks
        if self._graphs:
            self._graphs.clear()

    def _compute(self, batch: Batch) -> Output:
        def attend(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
        ) -> Tensor:
            if layer not in self._caches:
                self._caches[layer] = self._new_cache(keys)
            cache = self._caches[layer]
            cache.reserve(self._blocks)
            cache.store(keys, values, batch)
            return cache.attend(queries, batch, scoring)

        def forward() -> Tensor:
            return self._model(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None],
                use_cache=False,
                logits_to_keep=batch.sampled,
                attend=attend,
            ).logits[0]

        return _steered(self._sites, batch, forward)


class OwnCacheRunner:
    """The slower path: each sequence alone, with the model's own attention and cache."""

    def __init__(self, model: Any, sites: Sites) -> None:
        self._model, self._sites = model, sites
        # transformers renamed this argument within the supported versions.
        named = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in named else "past_key_values"

    def passes(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        return [[chunk] for chunk in chunks]

    def forward(self, chunks: list[Chunk], batch: Batch) -> Output:
        (chunk,), batch = chunks, batch.to(self._model.device)

        def forward() -> Tensor:
            output = self._model(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None],
                use_cache=True,
                logits_to_keep=1,
                **{self._cache_name: chunk.sequence.own_cache},
            )
            chunk.sequence.own_cache = output[self._cache_name]
            return output.logits[0, : chunk.samples]

        return _steered(self._sites, batch, forward)

    def forget_cache(self) -> None:
        """Each sequence holds its own."""
