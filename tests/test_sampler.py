import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from reflctrl.engine.local.sampler import penalise_repeats, sample
from reflctrl.engine.protocol import Sampling


@pytest.mark.parametrize("spread", [0.5, 4])  # flat enough to outgrow the shortlist, and peaked
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(1, top_p=1),
        Sampling(0.8, top_p=0.9, top_k=20),
        Sampling(1, top_p=1, top_k=100),
        Sampling(1, top_p=1, min_p=0.1),
    ],
)
def test_the_distribution_is_transformers_own(sampling, spread):
    logits = spread * torch.randn(1, 300, generator=torch.Generator().manual_seed(0))
    scores = TopKLogitsWarper(sampling.top_k or 300)(None, logits / sampling.temperature)
    scores = MinPLogitsWarper(sampling.min_p)(None, TopPLogitsWarper(sampling.top_p)(None, scores))
    draws = [(step + 0.5) / 4000 for step in range(4000)]
    tokens = torch.tensor(sample(logits.repeat(4000, 1), sampling, draws))
    shares = tokens.bincount(minlength=300) / 4000
    torch.testing.assert_close(shares, scores.softmax(-1)[0], atol=1.1 / 4000, rtol=0)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(top_p=1), Sampling(0)])
def test_a_banned_token_is_never_drawn(sampling):
    logits = torch.full((2, 300), -torch.inf)
    logits[:, 7] = 0
    assert sample(logits, sampling, [0.0, 1 - 1e-12]) == [7, 7]


def test_a_large_vocabulary_keeps_its_likeliest_tokens():
    logits = torch.randn(1, 6400, generator=torch.Generator().manual_seed(0))
    logits[0, ::200] += 3  # these share a column when the row is folded
    draws = [(step + 0.5) / 2000 for step in range(2000)]
    drawn = sample(logits.repeat(2000, 1), Sampling(5, top_p=1, top_k=50), draws)
    assert set(drawn) == set(logits[0].topk(50).indices.tolist())


def test_repetition_penalty():
    logits, seen = torch.randn(10), [1, 4, 4, 7]
    expected = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([seen]), logits[None].clone())
    penalise_repeats(logits, seen, 1.3)
    torch.testing.assert_close(logits, expected[0])
