import json
import subprocess
import sys

import pytest
import tiny
from test_fit import TRACES

from reflctrl import Direction, Response
from reflctrl.cli import display
from reflctrl.reasoning.steps import Keywords


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    tiny.save(folder / "talker", tiny.talker())
    tiny.save(folder / "other", tiny.talker(seed=1))
    tiny.save(folder / "plain", chat_tokenizer=tiny.tokenizer(tiny.template(""), ()))
    tiny.direction().save(folder / "direction")
    (folder / "damaged").write_bytes((folder / "direction").read_bytes()[:-9])
    (folder / "traces").write_text("\n".join(json.dumps(vars(trace)) for trace in TRACES))
    return folder


@pytest.fixture(autouse=True)
def among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


ASK = "ask Why? --model talker --direction direction --seed 1 --max-tokens 80"


def test_ask_shows_what_json_reports(run):
    response = json.loads(run(f"{ASK} --budget 60 --json")[1])
    assert list(response) == list(Response.__annotations__)
    assert response["reflection_steps"] and response["answer"]

    code, out, err = run(f"{ASK} --budget 60")
    assert code == 0
    assert out.count(display.REFLECTION_MARK) == response["reflection_steps"]
    shown = out.replace(display.REFLECTION_MARK, "").split()
    assert shown == f"{response['thinking']} Answer: {response['answer']}".split()
    assert f"{response['thinking_tokens']} thinking tokens" in err


def test_a_pipe_gets_each_token_as_it_comes(capsys):
    def stream():
        for thinking, shown in [
            ("Wa", "Wa"),
            ("Wait", "it"),
            ("Wait\n\nSo", " [reflection]\n\nSo"),
        ]:
            yield 0, Response(thinking, "", 1, 0, 1, 0, None)
            assert capsys.readouterr().out == shown

    display.single(stream(), Keywords())


def test_compare(run):
    command = f"{ASK} --strength -20 --layers 0-3 --site mlp --budget 30"
    both = json.loads(run(f"{command} --compare --json")[1])
    assert both["steered"] == json.loads(run(f"{command} --json")[1])
    assert both["unsteered"] == json.loads(run(f"{ASK} --strength 0 --json")[1])

    lines = run(f"{command} --compare")[1].splitlines()
    assert any("Unsteered" in line and "strength -20" in line for line in lines)
    assert f"80 unsteered, {both['steered']['thinking_tokens']} steered" in lines[-1]


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_model_text_stays_text(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    response = Response("[red]a\x1b]0;title\x07", "[/b]", 1, 1, 1, 0, "stop")
    display.single([(0, response)], Keywords())
    display.side_by_side([(0, response), (1, response)], ["A", "B"], Keywords())
    out = capsys.readouterr().out
    assert "[red]a" in out and "[/b]" in out and "\x1b]" not in out


def test_fit_and_then_ask(run, tmp_path):
    out = tmp_path / "fitted"
    command = f"fit --model talker --limit 8 --max-tokens 80 --out {out}"
    code, report, _ = run(command)
    record = Direction.load(out).fit
    assert (code, record["traces"]) == (0, 8)
    assert f"{record['reflection_steps']} reflection steps" in report
    assert f"cosine {record['agreement']:.2f}" in report

    assert "--force" in run(command)[2]
    assert run(f"fit --model talker --traces traces --keyword wait --out {out} --force")[0] == 0
    assert Direction.load(out).fit["keywords"] == ["wait"]

    ask = f"ask Why? --max-tokens 5 --direction {out} --model"
    assert run(f"{ask} talker")[0] == 0
    assert "fitted on talker and the weights of other differ" in run(f"{ask} other")[2]
    assert run(f"{ask} other --allow-other-model")[0] == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ask Q --model ./no/such/folder", "cannot load the model ./no/such/folder"),
        ("ask Q --model plain", "does not seem to think"),
        ("ask Q --model talker", "reflctrl fit --model talker --out"),
        ("ask Q --model talker --direction damaged", "cannot read damaged as a direction file"),
        ("ask Q --model talker --direction missing", "no direction file missing"),
        (f"{ASK} --strength nan", "finite"),
        (f"{ASK} --strength -inf", "finite"),
        (f"{ASK} --layers 3-1", "layers is empty"),
        (f"{ASK} --layers all", "--layers takes"),
        (f"{ASK} --device cuda:99", "no device cuda:99"),
        (ASK.replace("Why?", "x" * 2000), "context of talker holds 1,024"),
        ("fit --out no/folder/d", "folder that exists"),
        ("fit --out d --data missing", "cannot read missing"),
        ("fit --out d --data traces --traces traces", "not both"),
    ],
    ids=lambda value: value[-40:],
)
def test_bad_input_gets_one_line(run, command, message):
    code, out, err = run(command)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize("command", [[], ["ask"], ["eval"], ["reproduce"]])
def test_help_loads_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "reflctrl", *command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "Usage: reflctrl" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "rich"}
