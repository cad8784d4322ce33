"""Tiny random models, and tokenizers whose templates end as real families' do."""

from dataclasses import replace
from functools import cache
from itertools import chain

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from reflctrl import Control, Direction, Reasoner
from reflctrl.engine.local.engine import LocalEngine
from reflctrl.engine.local.setup import Settings
from reflctrl.reasoning.chat import ChatFormat
from reflctrl.reasoning.steps import Keywords
from reflctrl.steering.gate import Gate

LAYERS, HIDDEN, VOCAB = 4, 48, 300
THINK = ("<think>", "</think>")
WORDS = ("Wait", " wait", " waiter", "Hmm,", " But", " so")
DELIMITERS = ("\n\n", ".\n\n", "?\n\n")


def template(ending, header="<|assistant|>\n", system=""):
    return (
        "{{ bos_token }}" + system + "{% for m in messages %}"
        "<|{{ m.role }}|>{{ '\n' + m.content }}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}{{ " + repr(header) + " }}" + ending + "{% endif %}"
    )


OPENED = template("{{ '<think>\n' }}")
MODEL_OPENS = template(
    "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}",
    system="Use <think> a\n\nb </think> and then <think>\n\n",
)


@cache
def tokenizer(chat_template=OPENED, tags=THINK, words=WORDS + DELIMITERS):
    """One token a byte, plus `words` and `tags`. Like Llama's, it adds a BOS by default."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<|stop|>", "<pad>", *tags])
    backend.add_tokens([AddedToken(word, normalized=False) for word in words])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|stop|>",
        pad_token="<pad>",
        padding_side="left",
        chat_template=chat_template,
    )


_WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "exaone4": _WINDOWS,
    "gemma": {},
    "gemma2": _WINDOWS | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _WINDOWS,
    "glm4": {},
    "glm4_moe": _EXPERTS | {"n_routed_experts": 4},
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.2},
    "llama": {"attention_bias": True},
    "ministral3": {"sliding_window": 7},
    "mistral": {"sliding_window": 7},
    "mixtral": {"num_local_experts": 4, "sliding_window": 7},
    "olmo2": {},
    "olmo3": _WINDOWS,
    "qwen2": _WINDOWS | {"use_sliding_window": True},
    "qwen3": {"num_attention_heads": 18},  # more heads to a group than a tile has rows
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "seed_oss": {},
    "smollm3": {"use_cache": False},
    # These take the slower path.
    "gemma4_text": _WINDOWS
    | {
        "global_head_dim": 16,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
    },
    "phi3": {},
    "llama4_text": {"num_local_experts": 2, "attention_chunk_size": 8, "intermediate_size_mlp": 32},
    "qwen2_moe": _WINDOWS
    | _EXPERTS
    | {"num_experts": 4, "use_sliding_window": True, "shared_expert_intermediate_size": 32},
    "qwen3_5_text": {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


def model(family="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": 80,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,
        "bos_token_id": 256,
        "eos_token_id": 257,
        "pad_token_id": 258,
    }
    config = AutoConfig.for_model(family, **settings | FAMILIES[family] | overrides)
    built = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    built.eval().requires_grad_(False)
    for parameter in built.parameters():
        if parameter.ndim == 1:  # biases and norms start constant, which would hide mistakes
            parameter += 0.1 * torch.randn_like(parameter)
    return built


def talker(seed=0):
    """A model that often ends a step and often says "Wait", and seldom stops."""
    built = model(seed=seed, intermediate_size=72)  # not whole vectors, unlike the others
    built.model.embed_tokens.weight[:, 0] = 30  # a constant feature, to act as a bias
    built.model.norm.weight[:] = 2
    built.model.norm.weight[0] = 1
    head = built.lm_head.weight
    head[:, 0] = -1
    for word, bias in {".\n\n": 0.1, " wait": 0.1, " so": 0.1, " waiter": 0.1, "x": 0.1}.items():
        head[tokenizer().encode(word, add_special_tokens=False), 0] = bias
    return built


SOLVER_WORDS = (*WORDS, *DELIMITERS, "\\boxed{1}", "\\boxed{2}")


def solver(seed=0):
    """A model that thinks for a while, boxes 1 or 2 at random, and stops.

    Each token's embedding has a feature for its part of the response, which picks what may follow.
    """
    built, (close, one, two, stop) = (
        model(seed=seed),
        solver_ids("</think>", *SOLVER_WORDS[-2:], "<|stop|>"),
    )
    embedding, head = built.model.embed_tokens.weight, built.lm_head.weight
    embedding[:, :3] = torch.tensor([30.0, 0, 0])
    embedding[close, :3] = torch.tensor([0, 30.0, 0])
    embedding[[one, two], :3] = torch.tensor([0, 0, 30.0])
    built.model.norm.weight[:] = 2
    built.model.norm.weight[:3] = 1
    head[:, :3] = -3
    head[solver_ids(".\n\n", " wait", " so", "x"), 0] = 0.1
    head[close] = head[one] = head[two] = 0
    head[close, :3] = torch.tensor([0.03, -3, -3])
    head[[one, two], :3] = torch.tensor([-3.0, 1, -3])
    head[stop, 2] = 1
    return built


def solver_ids(*words):
    return [tokenizer(words=SOLVER_WORDS).encode(w, add_special_tokens=False)[0] for w in words]


SEEKER_WORDS = (*WORDS, *DELIMITERS, " found", "\\boxed{")


def seeker():
    """A model that boxes 1 once its thinking has said " found", and 2 before. It then runs on.

    Features 0 to 4 say which part of the response a token is. One attention head looks for
    feature 5, which that word alone has, and sets feature 6.
    """
    built, encode = model(), tokenizer(words=SEEKER_WORDS).encode
    close, box, one, two, brace, stop, found, *chatter = (
        encode(word, add_special_tokens=False)[0]
        for word in (
            *("</think>", "\\boxed{", "1", "2", "}", "<|stop|>", " found"),
            *(".\n\n", ".", " wait", " so", " waiter", "x"),
        )
    )
    embedding, head = built.model.embed_tokens.weight, built.lm_head.weight
    embedding[:, :7] = head[:, :7] = 0
    head *= 0.2
    head[:, :5] = -5
    for part, (tokens, following) in enumerate(
        [
            (slice(None), [*chatter, found, close]),
            ([close], [box]),
            ([box], [one, two]),
            ([one, two], [brace]),
            ([brace], [stop]),
        ]
    ):
        embedding[tokens, :5] = 30 * torch.eye(5)[part]
        head[following, part] = 0
    embedding[found, 5] = 30
    head[found, 0], head[close, 0], head[close, 6] = -0.12, -2, 5.4
    head[one, 2], head[one, 6] = -2, 12
    built.model.norm.weight[:7] = 1
    for layer in built.model.layers:
        attention = layer.self_attn
        attention.o_proj.weight[:7] = attention.o_proj.bias[:7] = layer.mlp.down_proj.weight[:7] = 0
    built.generation_config.update(
        do_sample=True, temperature=0.6, top_p=1.0, top_k=20, min_p=0.001
    )
    first = built.model.layers[0]
    first.input_layernorm.weight[:] = 1
    for projection in (first.self_attn.q_proj, first.self_attn.k_proj, first.self_attn.v_proj):
        projection.weight[:16] = projection.bias[:16] = 0
    first.self_attn.q_proj.bias[7] = 10  # the dimension that position turns least
    first.self_attn.k_proj.weight[7, 5] = first.self_attn.o_proj.weight[6, 0] = 2
    first.self_attn.v_proj.weight[0, 5] = 1
    return built


def reciter(pieces, chat_template=OPENED):
    """A model that always writes these pieces, and its tokenizer. Single characters go by bytes."""
    own = tokenizer(chat_template, words=tuple(piece for piece in pieces if len(piece) > 1))
    tokens = [own.encode(piece, add_special_tokens=False) for piece in (*pieces, "<|stop|>")]
    built, features = model(max_position_embeddings=4096), torch.eye(HIDDEN)
    built.model.embed_tokens.weight[:], built.lm_head.weight[:] = 999 * features[0], 0
    for place, token in enumerate(chain(*tokens)):
        built.lm_head.weight[token] = 9 * features[place]
        built.model.embed_tokens.weight[token] = 999 * features[place + 1]
    return built, own


def tuned(seed=0):
    """A direction with every part, all random."""
    generator = torch.Generator().manual_seed(seed + 100)
    sentence = torch.randn(2, LAYERS, HIDDEN, generator=generator)
    gate = Gate(2, 0.1 * torch.randn(HIDDEN, generator=generator), 0.15)
    efforts = {
        "minimal": Control(budget=3),
        "low": Control(where="sentence", settled_strength=-1, exit_above=0.9, budget=9),
        "medium": Control(where="sentence", settled_strength=-1, exit_above=1, budget=18),
        "xhigh": Control(0.5, end_loops=True),
    }
    return replace(direction(seed), sentence=sentence, gate=gate, efforts=efforts)


def direction(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return Direction(*torch.randn(2, LAYERS, HIDDEN, generator=generator))


def reasoner(built=None, chat_tokenizer=None, tags=None, device="cpu", steering=None, **settings):
    built, steering = built or model(), steering or direction()
    chat = ChatFormat(chat_tokenizer or tokenizer(), tags)
    engine = LocalEngine(built, chat, steering, Settings(torch.device(device), **settings))
    return Reasoner(engine, steering, Keywords())


def save(folder, built=None, chat_tokenizer=None):
    (built or model()).save_pretrained(folder)
    (chat_tokenizer or tokenizer()).save_pretrained(folder)
    return str(folder)
