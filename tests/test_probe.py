import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import reference
import tiny
import torch
from test_report import SETTINGS

import reflctrl
from reflctrl import Direction
from reflctrl.calibration.probe import train_probe
from reflctrl.engine.protocol import Request
from reflctrl.evaluation.folder import Key, Manifest, Reading, Result, RunFolder
from reflctrl.steering.direction import Probe

PROBE = "probe --train gsm8k/train.jsonl --test gsm8k/test.jsonl --out probe"


def test_confidence_is_read_at_the_closing_tag():
    weights, reasoner = torch.linspace(-3, 3, 8), tiny.reasoner()
    direction = replace(tiny.direction(1), probe=Probe(tuple(weights.tolist()), 0.5))
    reasoner.use(direction)
    prompt, replay = reasoner.chat.prompt("Q"), reasoner.chat.encode("a.\n\nb</think>")
    _, outputs = reference.forward(tiny.model(), prompt + replay)
    cosines = torch.cosine_similarity(outputs[-1], direction.vectors, dim=-1).flatten()

    ((_, closed),) = reasoner.run([Request(prompt, 2, replay=replay, capture="closing-tag")])
    assert closed.confidence == pytest.approx(float((cosines @ weights + 0.5).sigmoid()), abs=1e-4)
    assert reasoner.generate("Q", max_tokens=1, seed=0)[0].confidence is None


def test_the_probe_finds_a_signal_where_there_is_one(tmp_path):
    draws = np.random.default_rng(0)
    for name in ("train", "test"):
        questions = {f"{name}{n}": {"row": n, "gold": "1"} for n in range(150)}
        job = {"controls": ["unsteered"], "samples": 1, "questions": list(questions)}
        with RunFolder(tmp_path / name).locked() as folder:
            folder.save(Manifest(SETTINGS, {"name": name, "digest": name}, questions, [job]))
            for n, question in enumerate(questions):
                cosines = (draws.normal(size=8) + 3 * (n % 3 > 0) * np.eye(8)[2]) / 50 + 0.3
                reading = Reading(cosines, draws.normal(size=48)) if n > 2 else None
                result = Result(n % 3 > 0, "1", int(draws.integers(9, 99)), 99, 1, 0, 0, False)
                folder.add(Key(question, "unsteered", 0), result, {}, reading)
    train_probe(tiny.direction(), tmp_path / "train", tmp_path / "test", tmp_path)

    record = json.loads((tmp_path / "probe-scores.json").read_text())
    scores = record["scores"]
    assert record["test"] == {"data": "test", "right": 98, "wrong": 49, "left_out": 3}
    assert scores["direction"]["auroc"] > 0.93 and scores["direction"]["f1"] > 0.9
    assert (
        scores["final_layer"]["auroc_interval"][0]
        < 0.5
        < scores["final_layer"]["auroc_interval"][1]
    )
    assert scores["difference"]["auroc_interval"][0] > 0
    assert scores["always_correct"]["f1"] == pytest.approx(0.8)
    assert np.argmax(Direction.load(tmp_path / "probe.safetensors").probe.weights) == 2


def test_a_saved_probe_gives_the_confidence_that_was_scored(run, solver):
    code, out, err = run(f"{PROBE} {solver}")
    assert code == 0 and "AUROC" in out and "--direction probe/probe.safetensors" in err
    saved = "--model model --direction probe/probe.safetensors --max-tokens 40"
    run(f"eval --data gsm8k/test.jsonl {saved} --strengths 0 --out again")
    again = RunFolder(Path("again")).results()
    scored = json.loads(Path("probe/probe-scores.json").read_text())["predictions"]
    confidences = [again[question, "unsteered", 0].confidence for question in scored["question"]]
    assert confidences == pytest.approx(1 / (1 + np.exp(-np.array(scored["direction"]))), abs=1e-3)
    assert 0 < json.loads(run(f"ask Q {saved} --budget 2 --json")[1])["confidence"] < 1


def test_what_a_probe_cannot_be_made_from(run, solver):
    assert "40 questions are in both" in run(f"{PROBE} {solver} --train gsm8k/test.jsonl")[2]
    assert "use more questions" in run(f"{PROBE} {solver} --limit 4")[2]
    assert len(RunFolder(Path("probe/train")).results()) == 4  # which a larger run builds on


def test_another_direction_takes_effect_without_loading_again(solver):
    def answer(reasoner):
        return reasoner.generate(["Q"] * 8, 20, max_tokens=40, seed=0)

    reasoner = reflctrl.load("model")
    for name in ("model.direction", "other.direction"):
        before = reasoner.direction and answer(reasoner)
        reasoner.use(Direction.load(name))
        assert before != answer(reasoner) == answer(reflctrl.load("model", direction=name))


def test_reproduce(run, solver):
    command = "reproduce --model model --max-tokens 40 --data-dir . --out study --fit-limit 80"
    code, out, err = run(f"{command} --limit 2")
    assert code == 0 and "left out probe: the probe needs" in err
    rows = json.loads(Path("study/summary.json").read_text())
    controls = {(row["data"], row["control"]) for row in rows}
    assert {
        "all-token:-0.12",
        "strength:-0.48/read-at:first-token",
        "strength:-0.48/layers:0-3",
    } < {control for data, control in controls if data == "gsm8k"}
    assert {("math500", "nowait"), ("mmlu:formal_logic", "strength:0.48")} < controls
    assert "DeepSeek-R1-Distill-Llama-8B" in out

    fitted = Path("study/delimiter.safetensors").read_bytes()
    run(f"eval --data gsm8k/test.jsonl {solver} --limit 9 --strengths 0 --out study/gsm8k")
    _, out, err = run(f"{command} --limit 40 --parts probe")
    assert "left out probe" not in err
    stored, read = (folder := RunFolder(Path("study/gsm8k"))).results(), folder.readings()
    assert all(k in read for k, r in stored.items() if k.control == "unsteered" and not r.cut_off)
    assert fitted == Path("study/delimiter.safetensors").read_bytes()
    page = Path("study/report.html").read_text()
    assert all(f"Figure {n}." in page for n in "2345") and all(f"Table {n}." in page for n in "123")

    assert "the weights of other differ" in run(f"{command} --limit 2 --model other")[2]
    Path("summary.json").write_text("mine")
    assert "summary.json is not from reflctrl" in run(f"{command} --out .")[2]
    assert "a part must be one of" in run(f"{command} --parts all")[2]
