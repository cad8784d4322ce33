"""Loading a model from the hub or a folder, and reading its own settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ...errors import ReflctrlError, first_line
from ...options import Precision
from ..protocol import Sampling


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        where = "" if Path(name).is_dir() else " (it is not a folder, so it was sought on the hub)"
        raise ReflctrlError(f"cannot load the model {name}{where}: {first_line(error)}") from error


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        return AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)


def load_model(name: str, precision: Precision) -> Any:
    dtype = "auto" if precision in ("auto", "int8") else getattr(torch, precision)
    with _loading(name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):  # transformers fills these with noise
            raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}")
    return model.eval().requires_grad_(False)


def default_sampling(model: Any) -> Sampling:
    given = {f.name: getattr(model.generation_config, f.name, None) for f in fields(Sampling)}
    return Sampling(**{name: value for name, value in given.items() if value is not None})


def stop_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    own = model.generation_config.eos_token_id
    tokens = [*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id]
    return frozenset(token for token in tokens if token is not None)
