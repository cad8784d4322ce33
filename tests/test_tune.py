import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import reference
import tiny
import torch
from test_engine_batching import record_passes
from test_gate import SEEKER, knowing, seeker

from reflctrl import Control, Direction, ReflctrlError, Trace, fit, tune
from reflctrl.calibration.tuning import levels, settling
from reflctrl.calibration.tuning.inquiry import pursue
from reflctrl.calibration.tuning.store import Store
from reflctrl.engine.job import Job
from reflctrl.steering.gate import Gate

QUESTIONS = [f"Question {'abcdefgh'[n // 8]}{'abcdefgh'[n % 8]}" for n in range(64)]


def results(reasoner, ask, requests):
    inquiries = (ask(reasoner, request) for request in requests)
    found = dict(pursue(reasoner.engine, inquiries, lambda _: None))
    return [found[index] for index in range(len(requests))]


def test_the_direction_for_sentences_is_the_difference_of_means():
    sentences = [
        "First it is 3.5 or so.",
        " Wait, no.",
        " But why?",
        " It is plain, but long.",
        " So done now",
    ]
    traces = [
        Trace(question, "".join(sentences) + ".\n\nWait.\n\nplain step\n\nend")
        for question in QUESTIONS[:12]
    ]
    model, tokenizer, kinds = tiny.model(), tiny.tokenizer(), [[], []]
    for trace in traces:
        prompt = tokenizer.encode(f"<|user|>\n{trace.question}<|stop|><|assistant|>\n<think>\n")
        tokens = prompt + tokenizer.encode(trace.response, add_special_tokens=False)
        _, outputs = reference.forward(model, tokens)
        _decimal_point, *ends, _too_late = reference.sentence_ends(tokenizer, tokens, len(prompt))
        for end, reflects in zip(ends, [1, 1, 0, 0, 1, 0], strict=True):
            kinds[reflects].append(outputs[end])
    direction = fit(tiny.reasoner(), traces=traces)
    expected = torch.stack(kinds[1]).mean(0) - torch.stack(kinds[0]).mean(0)
    torch.testing.assert_close(direction.sentence, expected, atol=1e-4, rtol=0)


def test_trials_find_where_the_answer_settled_and_reuse_the_trace():
    reasoner = seeker()
    requests = reasoner.requests(
        QUESTIONS[:6], control=Control(exit_above=1), max_tokens=400, seed=0
    )
    tokens = [[] for _ in requests]
    for index, update in Job(reasoner.engine, requests):
        tokens[index] += update.tokens
    passes = record_passes(reasoner)
    labelled = results(reasoner, settling.label_trace, requests)
    for own, examples in zip(tokens, labelled, strict=True):
        texts = SEEKER.batch_decode([[token] for token in own])
        expected = [
            position > texts.index(" found")
            and (texts[position] != "." or texts[position + 1][0] == " ")
            for position in examples["positions"]
        ]
        assert examples["settled"].tolist() == expected
    assert np.ptp(np.concatenate([each["settled"] for each in labelled]).astype(int)) == 1
    trials = [c for chunks in passes for c in chunks if c.sequence.request.replay]
    assert (
        max(len(chunk.tokens) for chunk in trials) < 64 < max(map(len, tokens))
    )  # a block, and the lead


def test_forked_candidates_equal_runs_of_their_own():
    torch.manual_seed(0)
    noisy = Gate(
        2,
        knowing().gate.weights * 0.3
        + 0.1 * torch.randn(tiny.HIDDEN) * (torch.arange(tiny.HIDDEN) > 6),
        -1.0,
    )
    reasoner = tiny.reasoner(tiny.seeker(), SEEKER, steering=replace(knowing(), gate=noisy))
    requests = reasoner.requests(QUESTIONS[:6], max_tokens=100, seed=0)
    forked = results(reasoner, levels.try_candidates, requests)
    for request, responses in zip(requests, forked, strict=True):
        own = dict(reasoner.run([replace(request, control=each) for each in levels.CANDIDATES]))
        assert responses == [asdict(replace(own[n], settled=())) for n in sorted(own)]
    assert max(len({response["thinking"] for response in each}) for each in forked) >= 3


def chosen(losses, savings=range(10, 100, 10), drop=1):
    points = [
        {"accuracy_change": -loss / 100, "total_tokens_change": -saving / 100}
        for loss, saving in zip(losses, savings, strict=True)
    ]
    efforts = levels.choose(points, drop)
    places = {control: index for index, control in enumerate(levels.CANDIDATES)}
    return [places.get(efforts[name]) for name in ("medium", "low", "minimal")]


def test_choosing_the_levels():
    assert chosen([0, 0, 0, 0, 1, 1, 3, 5, 9]) == [2, 5, 8]
    assert chosen([0, 0, 0, 0, 1, 1, 3, 5, 9], drop=4) == [3, 6, 8]
    assert chosen([0] * 9) == [3, 7, 8]
    assert chosen([2, 0, 0, 0, 4, 4, 0, 5, 9]) == [1, 3, 8]  # luck, bad and good, is not followed
    assert chosen([3] * 9) == chosen([0] * 9, [0] * 9) == [None, None, 8]


@pytest.mark.parametrize("answers", [[None, float("nan")] * 32, ["1"] * 64])
def test_tuning_saves_tokens_and_keeps_the_answers(answers):
    reasoner = tiny.reasoner(tiny.seeker(), SEEKER)
    direction = tune(reasoner, QUESTIONS, answers, max_tokens=250)
    assert torch.equal(direction.attn, tiny.direction().attn)
    assert direction.tuning["held_out_questions"] == 32
    assert direction.tuning["with_answers"] == (32 if answers[0] else 0)
    fresh = [f"Other {'x' * number}" for number in range(16)]
    low, high = (
        reasoner.generate(fresh, effort=e, seed=0, max_tokens=250) for e in ("low", "high")
    )
    assert {response.answer for response in low} == {"\\boxed{1}"}
    assert sum(r.thinking_tokens for r in low) < 0.6 * sum(r.thinking_tokens for r in high)


def test_an_interrupted_tuning_resumes(tmp_path, monkeypatch):
    def run(out):
        reasoner = tiny.reasoner(tiny.seeker(), SEEKER)
        passes = record_passes(reasoner)
        return tune(reasoner, QUESTIONS[:40], out=out, max_tokens=150), passes

    stored, store = [], Store.__setitem__

    def interrupting(self, name, value):
        store(self, name, value)
        stored.append(name)
        if len(stored) in (4, 15, 40):
            raise KeyboardInterrupt

    whole, _ = run(None)
    monkeypatch.setattr(Store, "__setitem__", interrupting)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path / "d")
        assert not (tmp_path / "d").exists()
    run(tmp_path / "d")
    assert len(stored) == len(set(stored))  # nothing was done twice
    again, passes = run(tmp_path / "d")
    assert not passes
    for direction in (again, Direction.load(tmp_path / "d")):
        assert direction.efforts == whole.efforts
        torch.testing.assert_close(direction.gate.weights, whole.gate.weights, atol=0.02, rtol=0)


def test_too_little_to_tune_on():
    with pytest.raises(ReflctrlError, match="24 or more different questions, and has 1"):
        tune(seeker(), ["Why?"] * 50)
    reasoner = tiny.reasoner(tiny.talker(), steering=(before := tiny.tuned()))
    with pytest.raises(ReflctrlError, match="of 8, 0 led to a short answer"):
        tune(reasoner, QUESTIONS[:32], max_tokens=30)
    assert reasoner.direction is before


def test_the_commands(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save("model", tiny.seeker(), SEEKER)
    for name, rows in {
        "bare": [{"question": question} for question in QUESTIONS[:40]],
        "known": [{"question": question, "answer": 1} for question in QUESTIONS[40:]],
    }.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = "--model model --max-tokens 250"
    status, out, _ = run(f"tune {model} --data bare.jsonl --data known.jsonl --out d")
    out = " ".join(out.split())
    assert not status and "too small to tell" in out and "For 20 questions, a second" in out
    assert "d exists" in run(f"tune {model} --out d")[2]

    model += " --direction d --seed 0"
    default, medium, high = (
        json.loads(run(f"ask Why {model} --json {option}")[1])
        for option in ("", "--effort medium", "--effort high")
    )
    assert default == medium and default["settled"] and not high["settled"]
    assert "give no other" in run(f"ask Why {model} --effort low --strength 1")[2]

    evaluation = f"eval {model} --data known.jsonl --efforts xhigh,low --out run"
    assert not run(f"{evaluation} --baselines sentence:-0.5")[0]
    rows = {row["control"]: row for row in json.loads((tmp_path / "run/summary.json").read_text())}
    assert list(rows) == ["unsteered", "effort:low", "effort:xhigh", "sentence:-0.5"]
    assert rows["effort:low"]["thinking_tokens_verdict"] == "lower"
    direction = Direction.load("d")
    replace(direction, efforts={**direction.efforts, "low": Control(budget=1)}).save("d")
    assert "effort:low is" in run(evaluation)[2]
