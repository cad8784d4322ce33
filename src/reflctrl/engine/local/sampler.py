"""Choosing tokens.

A draw depends only on the request's seed and the token's position, so batching, preemption and
guessing leave a response as it would be alone.
"""

import random

import torch
from torch import Tensor

from ..protocol import Sampling

_SHORTLIST = 64  # nearly always holds the nucleus, and spares sorting the vocabulary


def draw(seed: int, position: int) -> float:
    return random.Random(f"{seed} {position}").random()


def penalise_repeats(logits: Tensor, seen: list[int], penalty: float) -> None:
    repeated = logits[seen]
    logits[seen] = torch.where(repeated > 0, repeated / penalty, repeated * penalty)


def sample(logits: Tensor, sampling: Sampling, draws: list[float]) -> list[int]:
    """A token for each row of `logits`, with transformers' order of top-k, top-p and min-p."""
    if sampling.temperature < 1e-5:
        return logits.argmax(-1).tolist()
    probabilities = (logits / sampling.temperature).softmax(-1)
    uniform = torch.tensor(draws, device=logits.device)[:, None]
    tokens, enough = _sample_among(sampling.top_k or _SHORTLIST, probabilities, sampling, uniform)
    if not enough.all():
        rest = probabilities[~enough]
        tokens[~enough], _ = _sample_among(rest.shape[1], rest, sampling, uniform[~enough])
    return tokens.tolist()


def _sample_among(
    count: int, probabilities: Tensor, sampling: Sampling, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample from the `count` likeliest tokens, and say in which rows no other could be drawn."""
    top, tokens = probabilities.topk(min(count, probabilities.shape[1]))
    if sampling.top_k:
        top = top / top.sum(-1, keepdim=True)
    kept = (
        (top.cumsum(-1) - top < sampling.top_p) & (top >= sampling.min_p * top[:, :1]) & (top > 0)
    )
    mass = (top * kept).cumsum(-1)
    if sampling.top_p == 1 and not sampling.min_p:  # nothing is cut, so the total is known
        target = uniform
        enough = uniform[:, 0] < mass[:, -1]
    else:
        target = uniform * mass[:, -1:]
        enough = ~kept[:, -1]
    choice = (mass <= target).sum(-1).minimum(kept.sum(-1) - 1).clamp(min=0)
    return tokens.gather(1, choice[:, None])[:, 0], enough | bool(sampling.top_k)
