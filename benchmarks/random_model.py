"""Write a checkpoint of random weights with a real model's shape, and a direction for it.

It is for timing only. It borrows the default model's tokenizer, and samples from its 50 likeliest
tokens, because random weights spread the probability over the whole vocabulary.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from reflctrl import Direction
from reflctrl.options import DEFAULT_MODEL

# family, layers, hidden, MLP, heads, key heads, vocabulary
SHAPES = {
    "llama-8b": ("llama", 32, 4096, 14336, 32, 8, 128256),
    "qwen-14b": ("qwen2", 48, 5120, 13824, 40, 8, 152064),
    "qwen-1.5b": ("qwen2", 28, 1536, 8960, 12, 2, 151936),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu", help="where the weights are drawn")
    options = parser.parse_args()
    family, layers, hidden, mlp, heads, key_heads, vocabulary = SHAPES[options.shape]
    config = AutoConfig.for_model(
        family,
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        max_position_embeddings=32768,
    )
    torch.manual_seed(0)
    with torch.device(options.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config = GenerationConfig(do_sample=True, top_k=50)
    model.save_pretrained(options.folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(options.folder)
    # In a folder of its own, or it would be taken for weights.
    (options.folder / "steering").mkdir(exist_ok=True)
    direction = Direction(*torch.randn(2, layers, hidden) / 100)
    direction.save(options.folder / "steering" / "direction.safetensors")
