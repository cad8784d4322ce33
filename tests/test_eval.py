import json
import shutil
from pathlib import Path

import pytest
import tiny

from reflctrl import grade
from reflctrl.engine.local.engine import LocalEngine
from reflctrl.evaluation.arms import Arm, arms_of
from reflctrl.evaluation.folder import RunFolder
from reflctrl.evaluation.study import load_studies

EVAL = "eval --data gsm8k/test.jsonl"


def results(folder):
    return RunFolder(Path(folder)).results()


def summary(folder):
    return {row["control"]: row for row in json.loads(Path(folder, "summary.json").read_text())}


@pytest.fixture
def submitted(monkeypatch):
    requests, submit = [], LocalEngine.submit

    def noting(engine, request, deliver):
        requests.append(request)
        return submit(engine, request, deliver)

    monkeypatch.setattr(LocalEngine, "submit", noting)
    return requests


def test_every_kind_of_control(run, solver, submitted):
    baselines = "nowait,all-token:-0.48,budget:3,concise,no-think"
    options = f"--limit 12 --samples 2 --strengths=-0.96,0 --baselines {baselines} --out run"
    code, out, _ = run(f"{EVAL} {solver} {options}")
    rows, stored = summary("run"), results("run")
    assert code == 0 and set(rows) == {"unsteered", "strength:-0.96", *baselines.split(",")}
    assert all(name in out for name in rows) and len(submitted) == len(stored) == 7 * 24
    assert {request.control for request in submitted} == {Arm.named(n).control for n in rows}

    texts = dict(RunFolder(Path("run")).traces())
    for name, row in rows.items():
        own = {key: result for key, result in stored.items() if key.control == name}
        right = sum(grade(texts[key]["answer"], "1") for key in own)
        assert (row["n"], row["questions"], row["accuracy"]) == (24, 12, pytest.approx(right / 24))
        assert row["total_tokens"] == pytest.approx(sum(r.total_tokens for r in own.values()) / 24)
        assert any(key.sample and texts[key] != texts[key._replace(sample=0)] for key in own)
        assert ("wait" in "".join(texts[key]["thinking"] for key in own)) == (
            name not in ("nowait", "no-think")
        )
        assert texts[next(iter(own))]["prompt"].endswith("Be concise.") == (name == "concise")
    assert 0 < rows["unsteered"]["accuracy"] < 1
    assert rows["budget:3"]["thinking_tokens"] <= 5 and rows["no-think"]["thinking_tokens"] == 0
    assert rows["budget:3"]["thinking_tokens_verdict"] == "lower"


def test_names_say_everything():
    arms = arms_of(
        ["strength:-1", "strength:-1.0", "strength:0", "nowait"], ["0-2"], ["both", "mlp"]
    )
    names = ["unsteered", "strength:-1/layers:0-2", "strength:-1/layers:0-2/site:mlp", "nowait"]
    assert [arm.name for arm in arms] == names
    assert list(map(Arm.named, names)) == arms
    assert arms[2].control.places(4)[..., 0].tolist() == [[0, 0, 0, 0], [1, 1, 1, 0]]


def test_running_again_adds_only_what_is_new(run, solver, submitted):
    run(f"{EVAL} {solver} --limit 3 --out grown")
    whole = f"{EVAL} {solver} --limit 5 --samples 2 --strengths=-0.48,1 --out"
    run(f"{whole} grown")
    run(f"{whole} grown")
    assert len(submitted) == 30
    run(f"{whole} fresh")
    assert results("grown") == results("fresh") and summary("grown") == summary("fresh")


def test_an_interrupted_run_is_reported_fairly_and_resumes(run, solver, monkeypatch):
    command, add = f"{EVAL} {solver} --limit 12 --max-batch 8 --out", RunFolder.add

    def interrupt(folder, *arguments):
        if len(folder.results()) == 15:
            raise KeyboardInterrupt
        add(folder, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "add", interrupt)
        assert run(f"{command} run")[0] == 130
    for name in ("results", "traces"):
        with Path(f"run/{name}.jsonl").open("a") as file:
            file.write('{"question":"torn')

    assert "UNFINISHED" in run("report run")[1]
    (study,) = load_studies([Path("run")])
    order = study.manifest.jobs[0]["questions"]
    assert all(list(used) == order[: len(used)] for used in study.results.values())
    assert study.unfinished > 24 - 15  # some finished ahead of their turn

    assert "UNFINISHED" not in run(f"{command} run")[1]
    run(f"{command} fresh")
    assert results("run") == results("fresh")
    assert len(list(RunFolder(Path("run")).traces())) == 24


def test_shards_merge_into_the_whole(run, solver):
    for folder, shard in (("a", "1/2"), ("b", "2/2"), ("whole", "1/1")):
        run(f"{EVAL} {solver} --limit 11 --shard {shard} --out {folder}")
    assert (len(results("a")), len(results("b"))) == (12, 10)
    assert run("report a b b --out merged")[0] == 0
    assert summary("merged") == summary("whole")

    run(f"{EVAL} {solver} --limit 1 --temperature 1 --out hotter")
    assert "temperature is 0.6 in one and 1.0 in the other" in run("report a hotter")[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--max-tokens 41", "max_tokens is 40 in one and 41"),
        ("--seed 1", "seed is"),
        ("--precision int8", "precision is"),
        ("--model other", "weights is"),
        ("--direction other.direction", "delimiter direction is"),
        ("--keyword hmm", "keywords is"),
        ("--data math500/test.jsonl", "2 of its questions, from gsm8k/test.jsonl, are not in"),
        ("--data edited", "is '1' in one and '2' in the other"),
    ],
)
def test_conflicting_settings_are_refused(run, solver, change, message):
    Path("edited").write_text(Path("gsm8k/test.jsonl").read_text().replace('"1"', '"2"'))
    command = f"{EVAL} {solver} --limit 2 --out run"
    run(command)
    before = {file: file.read_bytes() for file in Path("run").glob("*.json*")}
    code, _, err = run(f"{command} {change}")
    assert code == 1 and message in err
    assert before == {file: file.read_bytes() for file in before}


def test_a_fine_tune_is_another_model(run, solver):
    tuned = tiny.solver()
    tuned.model.layers[0].mlp.down_proj.weight += 0.01
    tiny.save("tuned", tuned, tiny.tokenizer(words=tiny.SOLVER_WORDS))
    run(f"{EVAL} {solver} --limit 2 --out base")
    assert "weights is" in run(f"{EVAL} {solver} --limit 2 --model tuned --out base")[2]
    run(f"{EVAL} {solver} --limit 2 --model tuned --out own")
    out = run("report base own")[1]
    assert "model on gsm8k" in out and "tuned on gsm8k" in out


def test_two_runs_cannot_share_a_folder(run, solver):
    with RunFolder(Path("run")).locked():
        assert "another run is writing" in run(f"{EVAL} {solver} --limit 1 --out run")[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--strengths=a", "'a' in 'strength:a' is not a number"),
        ("--baselines budget:1.5", "not a whole number"),
        ("--baselines short", "the baselines are nowait"),
        ("--layers 0-9", "no layer 4"),
        ("--baselines nowait --layers 0-1", "need something to steer"),
        ("--sites head", "must be one of attn, mlp"),
        ("--shard 0/2", "from 1 to N"),
        ("--shard 3/3 --limit 2", "has no questions"),
        ("--data gsm9k", "neither a file nor one of gsm8k"),
        ("--out gsm8k", "neither a run folder nor empty"),
    ],
)
def test_bad_input_gets_one_line_and_no_folder(run, solver, options, message):
    code, out, err = run(f"{EVAL} {solver} --out run {options}")
    assert (code, out, err.count("\n")) == (1, "", 1) and message in err
    assert not Path("run").exists()


def test_baselines_need_no_direction(run, solver):
    command = f"{EVAL} --model model --max-tokens 9 --limit 1 --out run"
    assert "reflctrl fit --model model" in run(command)[2]
    assert run(f"{command} --baselines nowait")[0] == 0
    assert list(summary("run")) == ["unsteered", "nowait"]


def test_a_version_1_folder_opens(run, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures/run-v1", tmp_path / "run")
    assert run(f"report {folder}")[0] == 0
    figures = [(r["n"], r["accuracy"], r["thinking_tokens"]) for r in summary(folder).values()]
    assert figures == [(2, 0.5, 30), (2, 1, 15)]
    assert "Wait, is it?" in (folder / "report.html").read_text()
    (reading,) = RunFolder(folder).readings().values()
    assert (reading.cosines.tolist(), reading.state.tolist()) == ([0.5, -0.25], [1, 2, 3])

    manifest = folder / "run.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 9'))
    assert "version 9; upgrade" in run(f"report {folder}")[2]
