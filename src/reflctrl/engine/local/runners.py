"""Two ways to run a pass: all chunks at once over the block cache, or one by one."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from .attention import Scoring
from .cache import LayerCache, Layout
from .sequence import Chunk

Attend = Callable[[Tensor, LayerCache, Layout, Scoring], Tensor]

# Families whose attention is fully described by what they pass to the attention function. Others
# may hide a window in a mask or keep recurrent state. The tests hold each to transformers' logits.
PAGED_FAMILIES = {
    *("llama", "mistral", "mixtral", "ministral3", "smollm3", "granite", "seed_oss", "gpt_oss"),
    *("qwen2", "qwen3", "qwen3_moe", "glm4", "glm4_moe"),
    *("gemma", "gemma2", "gemma3_text", "olmo2", "olmo3", "exaone4"),
}
# The other kinds of RoPE depend on the longest sequence in the pass.
_FIXED_ROPE = {"default", "linear", "llama3", "yarn"}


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


class PagedRunner:
    """The fast path: one flat batch with no padding, whatever the chunks' lengths."""

    def __init__(self, model: Any, attend: Attend, dtype: torch.dtype, capacity: int) -> None:
        model.set_attn_implementation("reflctrl")
        self._model, self._dtype, self._capacity = model, dtype, capacity
        self._caches: dict[int, LayerCache] = {}
        self._attend = attend

    def passes(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        return [chunks] if chunks else []

    def forward(self, chunks: list[Chunk]) -> Tensor:
        """The logits that the chunks sample from, as `[rows, vocabulary]`."""
        device = self._model.device
        layout = Layout(chunks, device)

        def attend(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, how: Scoring
        ) -> Tensor:
            if layer not in self._caches:
                self._caches[layer] = LayerCache(keys, self._dtype, self._capacity)
            self._caches[layer].store(keys, values, layout)
            return self._attend(queries, self._caches[layer], layout, how)

        tokens: list[int] = []
        rows: list[int] = []
        for chunk in chunks:
            tokens += chunk.tokens
            rows += range(len(tokens) - chunk.samples, len(tokens))
        return self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=layout.positions[None],
            use_cache=False,
            logits_to_keep=torch.tensor(rows, dtype=torch.long, device=device),
            attend=attend,
        ).logits[0]


class OwnCacheRunner:
    """The slower path: each sequence alone, with the model's own attention and cache."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # transformers renamed this argument within the supported versions.
        named = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in named else "past_key_values"

    def passes(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        return [[chunk] for chunk in chunks]

    def forward(self, chunks: list[Chunk]) -> Tensor:
        (chunk,) = chunks
        output = self._model(
            input_ids=torch.tensor([chunk.tokens], device=self._model.device),
            position_ids=torch.arange(chunk.start, chunk.end, device=self._model.device)[None],
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: chunk.sequence.own_cache},
        )
        chunk.sequence.own_cache = output[self._cache_name]
        return output.logits[0, : chunk.samples]
