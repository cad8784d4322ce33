"""The engine computes what transformers computes."""

import pytest
import reference
import tiny
import torch

from reflctrl import Control
from reflctrl.engine.job import Job
from reflctrl.engine.local import attention, runners
from reflctrl.engine.protocol import Request, Sampling

THINKING = "One.\n\nWait, two?\n\nThree and a few more words\n\n"


def engine_logits(reasoner, requests):
    """Each request's tokens, and the logits that each of its sampled tokens came from."""
    runner, logits = reasoner.engine._runner, [{} for _ in requests]
    forward = runner.forward

    def recording(chunks, batch):
        output = forward(chunks, batch)
        rows = output.logits
        for chunk, own in zip(chunks, rows.split([c.samples for c in chunks]), strict=True):
            index = next(i for i, r in enumerate(requests) if r is chunk.sequence.request)
            logits[index] |= dict(enumerate(own.to("cpu", copy=True), chunk.end - chunk.samples))
        return output

    runner.forward = recording
    tokens = [list(request.prompt) for request in requests]
    for index, update in Job(reasoner.engine, requests):
        tokens[index] += update.tokens
    return tokens, logits


def assert_matches_transformers(reasoner, model, controls, tolerance=2e-4):
    chat = reasoner.chat
    requests = [
        Request(
            chat.prompt("Why?\n\n" * (1 + 9 * index)),
            8,
            control,
            Sampling(temperature=1),
            replay=chat.encode(THINKING),
        )
        for index, control in enumerate(controls)
    ]
    for request, tokens, logits in zip(requests, *engine_logits(reasoner, requests), strict=True):
        control, start = request.control, len(request.prompt)
        positions = reference.delimiters(chat.tokenizer, tokens, start)
        expected, _ = reference.forward(
            model,
            tokens,
            range(start, len(tokens)) if control.where == "all-token" else positions,
            tiny.direction(),
            control.strength,
            control.layers or (1, 2),
            [("attn", "mlp").index(site) for site in control.sites],
        )
        sampled = range(start + len(request.replay) - 1, len(tokens) - 1)
        actual = torch.stack([logits[position] for position in sampled]).float()
        torch.testing.assert_close(actual, expected[sampled].float(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_unsteered_and_steered(family):
    reasoner = tiny.reasoner(tiny.model(family))
    paged = isinstance(reasoner.engine._runner, runners.PagedRunner)
    assert paged == (family in runners.PAGED_FAMILIES)
    assert_matches_transformers(
        reasoner, tiny.model(family), [Control(), Control(-1), Control(0.5)]
    )


def test_every_fast_family_is_tested():
    assert runners.PAGED_FAMILIES.issubset(tiny.FAMILIES)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "qwen3"])
def test_attention_in_plain_torch(family):
    reasoner = tiny.reasoner(tiny.model(family))
    reasoner.engine._runner._new_cache = lambda like: attention.TorchCache(
        like, [like.dtype] * 2, 0
    )
    assert_matches_transformers(reasoner, tiny.model(family), [Control(), Control(-1)] * 4)


def test_layers_sites_and_all_token_mix_in_one_batch():
    controls = [
        Control(-1, layers=[0, 3]),
        Control(1, sites=["attn"]),
        Control(1, sites=["mlp"], layers=range(4)),
        Control(-0.5, where="all-token"),
    ]
    assert_matches_transformers(tiny.reasoner(), tiny.model(), controls)


def test_a_tokenizer_without_a_blank_line_token_is_steered():
    reasoner = tiny.reasoner(chat_tokenizer=tiny.tokenizer(words=()))
    assert_matches_transformers(reasoner, tiny.model(), [Control(-1)])


def test_rope_that_depends_on_the_batch_takes_the_slower_path():
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    reasoner = tiny.reasoner(tiny.model(**rope))
    assert isinstance(reasoner.engine._runner, runners.OwnCacheRunner)
    assert_matches_transformers(reasoner, tiny.model(**rope), [Control(), Control(-1)])


@pytest.mark.parametrize(
    ("family", "dtype", "int8", "tolerance"),
    [
        ("llama", torch.bfloat16, False, 0.03),
        ("llama", torch.float16, False, 0.005),
        ("llama", torch.bfloat16, True, 0.25),
        ("smollm3", torch.bfloat16, True, 0.25),  # its keys are int8 too
        ("qwen3_moe", torch.bfloat16, False, 0.25),
    ],
)
def test_lower_precisions_stay_close(family, dtype, int8, tolerance):
    def build():  # every expert is used, so that rounding cannot change the routing
        return tiny.model(family, num_experts_per_tok=4).to(dtype)

    reasoner = tiny.reasoner(build(), int8=int8)
    assert_matches_transformers(reasoner, build().float(), [Control(), Control(-1)], tolerance)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granite", "qwen3_5_text"])
@pytest.mark.parametrize("capture", ["sentence-end", "first-token", "closing-tag"])
def test_captured_activations(family, capture):
    reasoner = tiny.reasoner(tiny.model(family))
    prompt, replay = (
        reasoner.chat.prompt("Q\n\n"),
        reasoner.chat.encode("a.\n\nb\n\nc</think>\n\nd"),
    )
    request = Request(prompt, 0, Control(-1), capture=capture, replay=replay)
    captured = {k: v for _, u in Job(reasoner.engine, [request]) for k, v in u.activations.items()}

    assert (
        list(captured)
        == {"sentence-end": [1, 3], "first-token": [2, 4], "closing-tag": [5]}[capture]
    )
    steered = [len(prompt) + 1, len(prompt) + 3]
    _, outputs = reference.forward(
        tiny.model(family), prompt + replay, steered, tiny.direction(), -1
    )
    for position, activation in captured.items():
        torch.testing.assert_close(activation, outputs[len(prompt) + position], atol=1e-4, rtol=0)
