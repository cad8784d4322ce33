"""The method written out plainly, sharing no code with the package, to check the package by."""

import re
from contextlib import ExitStack

import torch

_AFTER_NORM = ("post_attention_layernorm", "post_feedforward_layernorm")
_SITES = dict.fromkeys(
    ("gemma2", "gemma3_text", "gemma4_text", "olmo2", "olmo3", "exaone4"), _AFTER_NORM
) | {
    "glm4": ("post_self_attn_layernorm", "post_mlp_layernorm"),
    "llama4_text": ("self_attn", "feed_forward"),
}


def forward(model, tokens, positions=(), direction=None, strength=0, layers=(1, 2), sites=(0, 1)):
    """One uncached pass: logits, and outputs before steering as [tokens, site, layer, hidden]."""
    scale = getattr(model.config, "residual_multiplier", 1)
    outputs = torch.zeros(len(tokens), 2, len(model.model.layers), model.config.hidden_size)

    def hook(site, layer):
        def add(_module, _args, result):
            output = result[0] if isinstance(result, tuple) else result
            rows = output.view(len(tokens), -1)
            outputs[:, site, layer] = rows * scale
            if strength and layer in layers and site in sites:
                rows[list(positions)] += (
                    strength * (direction.attn, direction.mlp)[site][layer] / scale
                )

        return add

    with ExitStack() as hooks:
        for index, layer in enumerate(model.model.layers):
            attention = "self_attn" if hasattr(layer, "self_attn") else "linear_attn"
            for site, name in enumerate(_SITES.get(model.config.model_type, (attention, "mlp"))):
                hooks.enter_context(getattr(layer, name).register_forward_hook(hook(site, index)))
        return model(torch.tensor([tokens]), use_cache=False).logits[0], outputs


def delimiters(tokenizer, tokens, prompt_length):
    """The positions to steer, for a response that starts inside its thinking."""
    found = []
    for position in range(prompt_length, len(tokens)):
        before, text = tokenizer.decode(tokens[position - 1]), tokenizer.decode(tokens[position])
        if text == "</think>":
            break
        if "\n\n" in before[-1:] + text:
            found.append(position)
    return found


def sentence_ends(tokenizer, tokens, prompt_length):
    thinking = [*tokenizer.batch_decode([[token] for token in tokens]), "</think>"]
    thinking = thinking[: thinking.index("</think>", prompt_length)]
    stops = [n for n, text in enumerate(thinking) if re.search(r"[.?][\s)]*$", text)]
    found = {*stops, *delimiters(tokenizer, tokens, prompt_length)}
    return sorted(position for position in found if position >= prompt_length)


def gated(model, tokens, positions, direction, strength, settled_strength):
    """Logits, and the gate's reading at each position, for a gate after layer 1 of 0 to 3."""
    sums = torch.full([len(tokens)], direction.gate.bias)

    def hook(site, layer):
        def add(_module, _args, result):
            rows = (result[0] if isinstance(result, tuple) else result)[0]
            for position in positions if layer in (1, 2) else ():
                extra = max(2 * sums[position].sigmoid() - 1, 0) * settled_strength * (layer == 2)
                rows[position] += (strength + extra) * direction.sentence[site, layer]

        return add

    def read(_module, args):
        sums.add_(args[0][0] @ direction.gate.weights)

    with ExitStack() as hooks:
        hooks.enter_context(model.model.layers[2].register_forward_pre_hook(read))
        for index, layer in enumerate(model.model.layers):
            for site, module in enumerate((layer.self_attn, layer.mlp)):
                hooks.enter_context(module.register_forward_hook(hook(site, index)))
        return model(torch.tensor([tokens]), use_cache=False).logits[0], sums.sigmoid()
