"""Finding a model's layers, and the modules whose outputs they add to the residual stream."""

from typing import Any

from torch import nn

from ..errors import ReflctrlError

_ATTENTION = ("self_attn", "linear_attn", "attn", "attention")
_MLP = ("mlp", "feed_forward", "block_sparse_moe")
# Families that normalise a sublayer's output before adding it. `post_attention_layernorm` alone
# tells nothing: in Llama it is the MLP's input norm.
_POST_NORMS = (
    ("post_attention_layernorm", "post_feedforward_layernorm"),  # Gemma, OLMo, EXAONE
    ("post_self_attn_layernorm", "post_mlp_layernorm"),  # GLM-4
)


def site_modules(layer: nn.Module) -> list[nn.Module]:
    children = dict(layer.named_children())
    for names in _POST_NORMS:
        if all(name in children for name in names):
            return [children[name] for name in names]
    found = [[children[name] for name in names if name in children] for names in (_ATTENTION, _MLP)]
    if any(len(modules) != 1 for modules in found):
        raise ReflctrlError(
            f"cannot steer {type(layer).__name__}: it needs one attention and one MLP sublayer, "
            f"and has {', '.join(children)}"
        )
    return [modules[0] for modules in found]


def shape_of(model: Any) -> tuple[int, int]:
    """Its layers, and the size of what each adds."""
    config = model.config.get_text_config()
    return config.num_hidden_layers, config.hidden_size


def decoder_layers(model: Any) -> nn.ModuleList:
    depth, _ = shape_of(model)
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise ReflctrlError(f"cannot steer {type(model).__name__}: it has no list of decoder layers")
