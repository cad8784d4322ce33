"""`steer()` on a user's own model."""

import pytest
import reference
import tiny
import torch

from reflctrl import Control, ReflctrlError, steer

TOKENIZER = tiny.tokenizer()


def prompts(*questions, tokenizer=TOKENIZER, **options):
    conversations = [[{"role": "user", "content": question}] for question in questions]
    return tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt", **options
    )


def encode(text, tokenizer=TOKENIZER):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("where", ["step", "all-token"])
def test_padded_batches_with_several_samples(use_cache, where):
    model, inputs = tiny.talker(), prompts("Short", "A </think> longer\n\none <think>\n\n")
    with steer(model, TOKENIZER, tiny.direction(), control=Control(-2, where)):
        output = model.generate(
            **inputs,
            max_new_tokens=25,
            do_sample=True,
            num_return_sequences=3,
            use_cache=use_cache,
            output_logits=True,
            return_dict_in_generate=True,
        )
    for row, logits in zip(output.sequences, torch.stack(output.logits, dim=1), strict=True):
        tokens = row[row != TOKENIZER.pad_token_id].tolist()
        start = len(tokens) - 25
        positions = reference.delimiters(TOKENIZER, tokens, start)
        assert positions
        positions = range(start, len(tokens)) if where == "all-token" else positions
        expected, _ = reference.forward(model, tokens, positions, tiny.direction(), -2)
        torch.testing.assert_close(logits, expected[start - 1 : -1], atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_whole_response_in_one_pass(family):
    model, prompt = tiny.model(family), prompts("Q\n\n<think>\n\n").input_ids[0].tolist()
    tokens = prompt + encode("a.\n\nb\n\nc</think>\n\nd")
    with steer(model, TOKENIZER, tiny.direction(), strength=-1, layers=range(3)):
        logits = model(torch.tensor([tokens])).logits[0]
    positions = [len(prompt) + 1, len(prompt) + 3]
    expected, _ = reference.forward(model, tokens, positions, tiny.direction(), -1, range(3))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    plain, _ = reference.forward(model, tokens)
    assert (logits - plain).abs().amax(-1).gt(1e-4).nonzero()[0] == positions[0]


def test_a_hand_written_decoding_loop():
    model, prompt = tiny.model(), prompts("Q").input_ids[0].tolist()
    response = encode("a.\n\nb")
    with steer(model, TOKENIZER, tiny.direction(), -1):
        output = model(torch.tensor([prompt]), use_cache=True)
        name = "cache" if "cache" in output else "past_key_values"
        for token in response:
            output = model(torch.tensor([[token]]), use_cache=True, **{name: output[name]})
    expected, _ = reference.forward(
        model, prompt + response, [len(prompt) + 1], tiny.direction(), -1
    )
    torch.testing.assert_close(output.logits[0, -1], expected[-1], atol=1e-4, rtol=0)

    with (
        steer(model, TOKENIZER, tiny.direction(), -1),
        pytest.raises(ReflctrlError, match="outside"),
    ):
        model(torch.tensor([[5]]), **{name: output[name]})


def test_thinking_that_the_prompt_supplies_is_not_steered():
    model = tiny.model()
    tokens = torch.tensor([prompts("Q").input_ids[0].tolist() + encode("a.\n\n")])
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    with steer(model, TOKENIZER, tiny.direction(), -1):
        logits = model.generate(tokens, **options).logits[0]
    assert torch.equal(logits, model.generate(tokens, **options).logits[0])


def test_with_thinking_off_nothing_is_steered():
    model, tokenizer = tiny.model(), tiny.tokenizer(tiny.MODEL_OPENS)
    prompt = prompts("Q", tokenizer=tokenizer, enable_thinking=False).input_ids[0].tolist()
    tokens = torch.tensor([prompt + encode("a.\n\nb", tokenizer)])
    with steer(model, tokenizer, tiny.direction(), -1):
        logits = model(tokens).logits
    assert torch.equal(logits, model(tokens).logits)


def test_strength_zero_is_the_plain_model_bit_for_bit():
    model = tiny.model().bfloat16()
    tokens = torch.tensor([prompts("Q").input_ids[0].tolist() + encode("a.\n\nb")])
    with steer(model, TOKENIZER, tiny.direction(), 0):
        logits = model(tokens).logits
    assert torch.equal(logits, model(tokens).logits)


def test_nowait_and_budget():
    model, inputs = tiny.talker(), prompts("Q", "Longer")
    with steer(model, TOKENIZER, control=Control(nowait=True, budget=60)):
        rows = model.generate(**inputs, max_new_tokens=120, do_sample=True)
    wait, close = encode(" wait</think>")
    for row in rows[:, inputs.input_ids.shape[1] :].tolist():
        assert row.index(close) in (60, 61)
        assert row.index(wait) > row.index(close)


def test_greedy_generation_matches_the_engine():
    model, inputs = tiny.talker(), prompts("Q")
    with steer(model, TOKENIZER, tiny.direction(), -30):
        row = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0]
    text = TOKENIZER.decode(row[inputs.input_ids.shape[1] :])
    assert "\n\n" in text
    (response,) = tiny.reasoner(tiny.talker()).generate("Q", -30, max_tokens=40, temperature=0)
    assert response.thinking == text.strip()


def test_leaving_by_an_exception_restores_the_model():
    model = tiny.model()
    tokens = torch.tensor([prompts("Q").input_ids[0].tolist() + encode("a.\n\nb")])
    before, attributes = model(tokens).logits, set(vars(model))
    with pytest.raises(ZeroDivisionError), steer(model, TOKENIZER, tiny.direction(), -1):
        assert not torch.equal(model(tokens).logits, before)
        raise ZeroDivisionError
    assert torch.equal(model(tokens).logits, before)
    assert set(vars(model)) == attributes
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_what_cannot_be_steered_is_refused():
    model, direction = tiny.model(), tiny.direction()
    with steer(model, TOKENIZER, direction, -1):
        with pytest.raises(ReflctrlError, match="beam search"):
            model.generate(**prompts("Q"), num_beams=2)
        with pytest.raises(ReflctrlError, match="input_ids"):
            model(inputs_embeds=torch.zeros(1, 2, tiny.HIDDEN))
        with pytest.raises(ReflctrlError, match="already"), steer(model, TOKENIZER, direction, 1):
            pass
    with pytest.raises(ReflctrlError, match="reflctrl fit"), steer(model, TOKENIZER, strength=-1):
        pass
    with (
        pytest.raises(ReflctrlError, match="wrapper"),
        steer(torch.nn.Sequential(model), TOKENIZER),
    ):
        pass
