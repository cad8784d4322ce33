"""Sentence-level steering, the gate, and the ends that it and the loop check put to a thinking."""

import json
from dataclasses import replace

import pytest
import reference
import tiny
import torch
from test_engine_batching import BLOCK_BYTES, record_passes, without_guesses
from test_engine_logits import engine_logits

from reflctrl import Control, ReflctrlError, steer
from reflctrl.engine.job import Job
from reflctrl.engine.protocol import Request, Sampling
from reflctrl.reasoning.chat import ChatFormat
from reflctrl.steering import loops
from reflctrl.steering.gate import Gate
from reflctrl.steering.rule import Rule

THINKING = "One. Is it 3.5? so (yes).\n\nWait, two?\n\nThree! Four. a. b. c.\n\nd."
SEEKER = tiny.tokenizer(words=tiny.SEEKER_WORDS)
EXIT = Control(where="sentence", settled_strength=-0.5, exit_above=0.5)
QUESTIONS = [f"Question {'long ' * number}" for number in range(8)]


def knowing():
    """Its gate reads whether the seeker has found the answer."""
    return replace(tiny.tuned(), gate=Gate(2, torch.eye(tiny.HIDDEN)[6], -5.0))


def seeker(**settings):
    return tiny.reasoner(tiny.seeker(), SEEKER, steering=knowing(), **settings)


@pytest.mark.parametrize(("strength", "settled_strength"), [(-1, 0), (0, -3), (0.5, -3)])
def test_the_engine_and_steer_compute_the_reference(strength, settled_strength):
    control = Control(strength, "sentence", settled_strength=settled_strength)
    reasoner, model, direction = tiny.reasoner(steering=tiny.tuned()), tiny.model(), tiny.tuned()
    prompt, replay = reasoner.chat.prompt("Why? So."), reasoner.chat.encode(THINKING)
    request = Request(prompt, 6, control, Sampling(temperature=1), replay=replay)
    other = replace(request, control=Control(-1))  # both kinds of vector in one pass
    (tokens, _), (logits, _) = engine_logits(reasoner, [request, other])

    ends = reference.sentence_ends(reasoner.chat.tokenizer, tokens, len(prompt))
    expected, settled = reference.gated(model, tokens, ends, direction, strength, settled_strength)
    assert strength or settled[ends].min() < 0.5 < settled[ends].max()
    sampled = range(len(prompt) + len(replay) - 1, len(tokens) - 1)
    actual = torch.stack([logits[position] for position in sampled])
    torch.testing.assert_close(actual, expected[sampled], atol=2e-4, rtol=0)
    with steer(model, tiny.tokenizer(), direction, control=control):
        torch.testing.assert_close(
            model(torch.tensor([tokens])).logits[0], expected, atol=2e-4, rtol=0
        )

    readings = {k: v for _, new in Job(reasoner.engine, [request]) for k, v in new.settled.items()}
    read = [end for end in ends if end < len(tokens) - 1 and settled_strength]
    assert readings == pytest.approx(
        {end - len(prompt): float(settled[end]) for end in read}, abs=1e-4
    )


def test_the_thinking_ends_at_the_first_sentence_end_after_the_answer_is_found():
    reasoner = seeker()
    plain = reasoner.generate(QUESTIONS, seed=0, max_tokens=300)
    gated = reasoner.generate(QUESTIONS, control=EXIT, seed=0, max_tokens=300)
    for whole, short in zip(plain, gated, strict=True):
        before, found, _ = whole.thinking.partition("found")
        assert short.thinking.startswith(before + found)  # untouched until then
        assert "\n\n" not in short.thinking.partition("found")[2]
        assert short.answer == "\\boxed{1}" and whole.settled == ()
        assert len(short.settled) == short.steps * ("." in short.thinking)
        assert all(reading < 0.5 for reading in short.settled[:-1])
    assert sum(r.thinking.endswith(".") and r.settled[-1] > 0.5 for r in gated) >= 6
    assert sum(r.thinking_tokens for r in gated) < 0.7 * sum(r.thinking_tokens for r in plain)


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_batch": 1}, {"cache_bytes": 8 * BLOCK_BYTES}, {"max_batch": 2, "draft": True}],
)
def test_exits_survive_batching_guesses_and_preemption(settings):
    def run(reasoner):
        control = replace(EXIT, exit_above=0.992)  # so near the readings that it is passed by some
        controls = [control, EXIT] * 4
        responses = reasoner.generate(QUESTIONS, control=controls, seed=1, max_tokens=120)
        return [replace(response, settled=()) for response in responses]

    assert run(seeker(**settings)) == run(without_guesses(seeker(max_batch=1)))


def test_an_exit_after_a_wrong_guess_is_forgotten(monkeypatch):
    guess = SEEKER.encode(" found.\n\nx", add_special_tokens=False)
    monkeypatch.setattr("reflctrl.engine.local.engine.look_up", lambda _, count: guess[:count])
    guessing, plain = (
        each.generate("Q", control=EXIT, seed=3, max_tokens=200)[0]
        for each in (seeker(), without_guesses(seeker()))
    )
    assert guessing.thinking == plain.thinking and plain.thinking_tokens > 5


@pytest.mark.parametrize("use_cache", [True, False])
def test_steer_exits_too(use_cache):
    model = tiny.seeker()
    prompts = [SEEKER.decode(ChatFormat(SEEKER).prompt(question)) for question in QUESTIONS[:3]]
    inputs = SEEKER(prompts, return_tensors="pt", padding=True, add_special_tokens=False)
    torch.manual_seed(0)
    with steer(model, SEEKER, knowing(), control=EXIT):
        rows = model.generate(
            **inputs,
            max_new_tokens=100,
            do_sample=True,
            num_return_sequences=2,
            use_cache=use_cache,
        )
    texts = SEEKER.batch_decode(rows[:, inputs.input_ids.shape[1] :])
    ends = [text.partition("found")[2].partition("</think>") for text in texts if "found" in text]
    assert len(ends) >= 5
    assert all(closed and "\n\n" not in rest.rstrip() for rest, closed, _ in ends)


def test_no_exit_at_a_decimal_point():
    chat = ChatFormat(tiny.tokenizer())
    rule = Rule(chat, tiny.VOCAB)
    texts = [("3.", "5"), ("3.", " so"), ("3.\n\n", "5"), ("3\u3002", "\u4e00")]
    states = [rule.follow(rule.state_after(chat.prompt("Q")), chat.encode(a))[-1] for a, _ in texts]
    logits = torch.eye(tiny.VOCAB)[[chat.encode(following)[0] for _, following in texts]]
    exits = rule.exits(EXIT, logits, torch.tensor(states), torch.ones(4))
    assert exits.tolist() == [False, True, True, True]


def test_what_counts_as_a_loop():
    torch.manual_seed(0)
    fresh, draft = torch.randint(1000, (2, 1200))
    varied = draft[:120].repeat(10)
    varied[::120] = fresh[:10]
    rows = {
        "fresh": (fresh, False),
        "one token": (torch.cat([fresh[:900], torch.full([300], 7)]), True),
        "a long period": (draft[:300].repeat(4), True),
        "rounds that differ by a word": (varied, True),
        "a draft and its copy": (draft[:600].repeat(2), False),
        "a loop that it has left": (torch.cat([draft[:100].repeat(11), fresh[:100]]), False),
    }
    found = loops.is_looping(torch.stack([tokens for tokens, _ in rows.values()]))
    assert dict(zip(rows, found.tolist(), strict=True)) == {k: v[1] for k, v in rows.items()}


def test_real_runaways_are_loops_and_real_traces_are_not(public_data):
    def looping(name):
        for row in json.loads((public_data / "traces" / name).read_text())[:40]:
            words = torch.tensor([hash(word) for word in row["model_answer"].split()[:8000]])
            yield any(loops.is_looping(words[:end]) for end in range(320, len(words), 256))

    assert all(looping("runaway_r1-distill-qwen-32b.json"))
    assert not any(looping("gsm8k_qwq-32b.json"))


def test_a_loop_is_ended_in_the_engine_and_in_steer():
    def stuck():
        model = tiny.talker()
        model.lm_head.weight[tiny.tokenizer().convert_tokens_to_ids("x"), 0] = 9
        return model

    reasoner, control = tiny.reasoner(stuck()), Control(end_loops=True)
    endless, ended = reasoner.generate(["Q"] * 2, control=[Control(), control], max_tokens=330)
    assert (endless.thinking_tokens, ended.thinking_tokens) == (330, 322)
    model, prompt = stuck(), torch.tensor([reasoner.chat.prompt("Q")])
    with steer(model, tiny.tokenizer(), control=control):
        (row,) = model.generate(prompt, max_new_tokens=323)
    assert reasoner.chat.decode(row[prompt.shape[1] :]) == "x" * 320 + "\n</think>x"


def test_a_response_is_shared_only_on_request_and_when_steered_alike():
    reasoner = without_guesses(tiny.reasoner(steering=tiny.tuned()))
    prompt, replay = reasoner.chat.prompt("Q"), reasoner.chat.encode(THINKING * 3)
    first = Request(prompt, 5, EXIT, replay=replay, share=True)
    others = [
        (replace(first, control=replace(EXIT, exit_above=1)), True),
        (replace(first, share=False), False),
        (replace(first, control=replace(EXIT, settled_strength=-9)), False),
        (replace(first, prompt=prompt + replay[:8], replay=replay[8:]), False),
    ]
    passes = record_passes(reasoner)
    for request, shares in others:
        fresh = list(tiny.reasoner(steering=tiny.tuned()).run([request]))
        list(reasoner.run([first]))
        passes.clear()
        assert next(reasoner.run([request]))[1].thinking == fresh[0][1].thinking
        assert (passes[0][0].start > len(replay) - 32) == shares
    reasoner.use(tiny.tuned(1))
    passes.clear()
    list(reasoner.run([first]))
    assert passes[0][0].start == 0


@pytest.mark.parametrize(
    ("direction", "options", "message"),
    [
        (tiny.direction(), {"effort": "low"}, "no effort levels.*reflctrl tune"),
        (tiny.direction(), {"control": EXIT}, "no gate.*reflctrl tune"),
        (tiny.direction(), {"control": Control(-1, "sentence")}, "for sentences.*reflctrl fit"),
        (tiny.tuned(), {"control": replace(EXIT, layers=[0, 1])}, "from layer 2 on"),
        (tiny.tuned(), {"effort": "low", "strength": 0}, "one or the other"),
        (tiny.tuned(), {"effort": "huge"}, "one of none, minimal"),
    ],
)
def test_what_cannot_be_done_is_refused(direction, options, message):
    with pytest.raises(ReflctrlError, match=message):
        tiny.reasoner(steering=direction).generate("Q", **options)
    with pytest.raises(ReflctrlError, match=message):
        steer(tiny.model(), tiny.tokenizer(), direction, **options).__enter__()
