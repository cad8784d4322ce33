"""Choosing tokens.

A draw depends only on the request's seed and the token's position, so batching, preemption and
guessing leave a response as it would be alone.
"""

import math
import random
from collections import Counter, defaultdict
from itertools import islice

import torch
from torch import Tensor

from ...reasoning.phases import Phase
from ...steering import loops
from ..protocol import Sampling
from .sequence import Chunk

_SHORTLIST = 64  # nearly always holds the nucleus, and spares sorting the vocabulary


class NotANumber(Exception):
    """Its argument is the chunk whose logits are not."""


def choose_tokens(chunks: list[Chunk], logits: Tensor) -> list[list[int]]:
    """For each chunk, the token after its own last one and after each of its guesses."""
    logits = logits.float()
    groups: dict[Sampling, dict[int, float]] = defaultdict(dict)  # each row's draw
    ends = [(c, end) for c in chunks for end in range(c.end - c.samples + 1, c.end + 1)]
    for row in logits.amax(-1).isfinite().logical_not().nonzero()[:1]:
        raise NotANumber(ends[row][0])
    for row, (chunk, end) in enumerate(ends):
        sequence, request = chunk.sequence, chunk.sequence.request
        count = end - sequence.prompt_length
        _penalise(logits[row], chunk, end)
        if request.control.constrains:
            _constrain(logits[row], chunk, end)
        groups[request.sampling][row] = random.Random(f"{request.seed} {count}").random()

    tokens: dict[int, int] = {}
    for sampling, draws in groups.items():
        rows = logits if len(groups) == 1 else logits[list(draws)]
        tokens.update(zip(draws, sample(rows, sampling, list(draws.values())), strict=True))
    in_order = (tokens[row] for row in range(len(ends)))
    return [list(islice(in_order, chunk.samples)) for chunk in chunks]


def _constrain(logits: Tensor, chunk: Chunk, end: int) -> None:
    """The host knows where the rule could have something to say, and asks it only there."""
    sequence, control, rule = chunk.sequence, chunk.sequence.request.control, chunk.sequence.rule
    state, count = chunk.states[end - chunk.start], end - sequence.prompt_length
    if rule.phase(state) is not Phase.THINKING:
        return
    settled = chunk.settled.get(end - 1, 0.0)
    ends = settled > control.threshold and bool(
        rule.exits(control, logits, torch.tensor(state), torch.tensor(settled))
    )
    if not ends and control.end_loops and loops.is_checked(count):
        ends = bool(loops.is_looping(torch.tensor(chunk.history(end)[sequence.prompt_length :])))
    if ends:
        sequence.deadline = min(sequence.deadline, count)
    if (due := count >= sequence.deadline) or control.nowait:
        logits[:] = rule.constrain(control, logits, torch.tensor(state), torch.tensor(due))


def _penalise(logits: Tensor, chunk: Chunk, end: int) -> None:
    sampling = chunk.sequence.request.sampling
    if sampling.repetition_penalty != 1:
        penalise_repeats(logits, chunk.history(end), sampling.repetition_penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = Counter(chunk.history(end)[chunk.sequence.prompt_length :])
        times = torch.tensor(list(counts.values()), device=logits.device)
        logits[list(counts)] -= sampling.presence_penalty + sampling.frequency_penalty * times


def penalise_repeats(logits: Tensor, seen: list[int], penalty: float) -> None:
    repeated = logits[seen]
    logits[seen] = torch.where(repeated > 0, repeated / penalty, repeated * penalty)


def sample(logits: Tensor, sampling: Sampling, draws: list[float]) -> list[int]:
    """A token for each row, with transformers' order of top-k, top-p and min-p.

    `logits` is overwritten, because fresh memory of its size costs more than the arithmetic.
    """
    if sampling.temperature < 1e-5:
        return logits.argmax(-1).tolist()
    weights = logits.sub_(logits.amax(-1, keepdim=True)).mul_(1 / sampling.temperature).exp_()
    uniform = torch.tensor(draws, device=logits.device)[:, None]
    count = sampling.top_k or _SHORTLIST
    tokens, enough = _sample_among(count, weights, sampling, uniform)
    while count < weights.shape[1] and not enough.all():
        count, rest = count * 16, ~enough
        tokens[rest], enough[rest] = _sample_among(count, weights[rest], sampling, uniform[rest])
    return tokens.tolist()


def _likeliest(weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, which is slow, on only the `count` columns of a folded row with the best maxima."""
    size = weights.shape[1]
    folds = math.gcd(size, 32)
    if count >= (width := size // folds):
        return weights.topk(min(count, size))
    columns = weights.view(-1, folds, width).amax(1).topk(count).indices
    tokens = (columns[..., None] + torch.arange(0, size, width, device=weights.device)).flatten(1)
    top, places = weights.gather(1, tokens).topk(count)
    return top, tokens.gather(1, places)


def _sample_among(
    count: int, weights: Tensor, sampling: Sampling, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample from the `count` likeliest tokens, and say in which rows no other could be drawn."""
    top, tokens = _likeliest(weights, count)
    top = top / (top if sampling.top_k else weights).sum(-1, keepdim=True)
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
