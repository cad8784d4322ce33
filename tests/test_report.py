import csv
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from reflctrl.evaluation.folder import Key, Manifest, Result, RunFolder

HOSTILE = '=1+1 </script><img src=x onerror="alert(1)"> [/b] $\\nope$ \x1b]0;x\x07'
SETTINGS = {"model": "m", "weights": "w", "layers": 36, "precision": "int8", "keywords": ["wait"]}
SETTINGS |= {"temperature": 0.6, "max_tokens": 99}


def store(path, tokens, name="data", text="Wait\n\nfine"):
    """A run in which each control thinks for the given tokens on each question."""
    count = max(map(len, tokens.values()))
    questions = {f"q{n}": {"row": n + 1, "gold": text} for n in range(count)}
    jobs = [
        {"controls": [control], "samples": 1, "questions": list(questions)[: len(own)]}
        for control, own in tokens.items()
    ]
    with RunFolder(path).locked() as folder:
        folder.save(Manifest(SETTINGS, {"name": name, "size": 99, "digest": name}, questions, jobs))
        for control, own in tokens.items():
            for n, length in enumerate(own):
                result = Result(n % 4 > 0, text, length, length + 10, 2, 1, 0.5, False)
                texts = dict.fromkeys(("prompt", "thinking", "answer"), text)
                folder.add(Key(f"q{n}", control, 0), result, texts, None)
    return path


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], (path / "report.html").read_text()
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    @property
    def traces(self):
        return json.loads(re.search(r'id="traces">(.*?)</script>', self.text, re.DOTALL)[1])


def test_changes_are_paired_on_shared_questions(run, tmp_path):
    plain = [100, 120] * 6 + [1000] * 12
    store(tmp_path, {"unsteered": plain, "strength:-1": [50, 60] * 6, "nowait": [90, 132] * 6})
    out = run(f"report {tmp_path}")[1]
    _, steered, nowait = json.loads((tmp_path / "summary.json").read_text())
    assert (steered["paired_questions"], steered["thinking_tokens_change"]) == (12, -0.5)
    assert steered["median_thinking_tokens_change"] == -0.5
    assert (steered["thinking_tokens_verdict"], steered["accuracy_verdict"]) == ("lower", "unclear")
    assert nowait["thinking_tokens_change"] > 0 and nowait["thinking_tokens_verdict"] == "unclear"
    assert out.count("]*") == 2  # both kinds of tokens, for the steered run

    run(f"report {tmp_path} --against strength:-1")
    assert json.loads((tmp_path / "summary.json").read_text())[0]["thinking_tokens_change"] == 1
    assert "no results for budget:5" in run(f"report {tmp_path} --against budget:5")[2]


def test_text_stays_text(run, tmp_path):
    store(tmp_path, {"unsteered": [9, 8], "strength:-1": [5, 4]}, name=HOSTILE, text=HOSTILE)
    code, out, _ = run(f"report {tmp_path}")
    page = Page(tmp_path)
    assert code == 0 and "[/b]" in out and "\x1b" not in out
    assert [tag for tag, _ in page.elements].count("script") == 2
    links = [a[name] for _, a in page.elements for name in ("src", "href", "onerror") if name in a]
    assert links and all(link.startswith(("data:image/svg+xml", "#")) for link in links)
    assert page.traces[0]["questions"][0]["responses"]["unsteered"]["answer"] == HOSTILE
    for name, column in (("responses.csv", "given"), ("summary.csv", "data")):
        with (tmp_path / name).open(newline="") as file:
            assert {row[column] for row in csv.DictReader(file)} == {f"'{HOSTILE}"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_the_traces_side_by_side(run, tmp_path):
    store(tmp_path, {"unsteered": [9, 8], "strength:-1": [5, 4]}, text=f"Wait\n\n{HOSTILE}")
    run(f"report {tmp_path}")
    command = ["chromium", "--headless", "--disable-gpu", "--disable-background-networking"]
    command += ["--disable-component-update", f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    page = subprocess.run(
        [*command, tmp_path / "report.html"], capture_output=True, text=True
    ).stdout
    pair = page.partition('<div id="pair">')[2].partition("</div>")[0]
    assert re.findall(r"<h3[^>]*>(.*?)</h3>", pair) == ["unsteered", "strength:-1"]
    assert pair.count('<p class="step reflection">Wait</p>') == 2
    assert "&lt;img src=x" in pair and "<img" not in pair


@pytest.mark.parametrize(
    ("controls", "figures"),
    [
        ([], ""),
        (["nowait"], "3"),
        (["strength:1", "all-token:1"], "234"),
        (["strength:1", "strength:1/layers:0-35"], "235"),
    ],
)
def test_figures_are_drawn_for_what_was_run(run, tmp_path, controls, figures):
    store(tmp_path, {control: [3, 4] for control in ["unsteered", *controls]})
    run(f"report {tmp_path}")
    page = Page(tmp_path)
    assert "".join(re.findall(r"<figcaption>Figure (\d)", page.text)) == figures
    assert len(list(tmp_path.glob("figures/*.svg"))) == len(figures)
    steps = page.traces[0]["questions"][0]["responses"]["unsteered"]["thinking"]
    assert steps == [["Wait", True], ["fine", False]]


def test_datasets_stay_apart_and_published_figures_stand_beside(run, tmp_path):
    for name in ("gsm8k", "mine"):
        store(tmp_path / name, {"unsteered": [3, 4], "strength:-0.96": [1, 2]}, name)
        (tmp_path / name / "traces.jsonl").unlink()  # results can be shared without the texts
    out = run(f"report {tmp_path}")[1]
    rows = json.loads((tmp_path / "summary.json").read_text())
    assert [(row["data"], row["n"]) for row in rows] == [("gsm8k", 2)] * 2 + [("mine", 2)] * 2
    assert out.count("QwQ-32B") == 1 and re.search(r"1,006.7 +1,162.5 +1,488.6 +2,256.9", out)


def test_an_ablation_is_named_and_compared_on_shared_questions(run, tmp_path):
    store(tmp_path, {"unsteered": [10, 10, 700], "strength:-1/site:mlp": [5, 5]})
    run(f"report {tmp_path}")
    assert "by strength, site:mlp: 2 questions" in Page(tmp_path).text
    row = r"m, site:mlp<br>\\\(2 questions\) \| [^|]*<br>5 [^|]*\| [^|]*<br>10 "
    assert re.search(row, (tmp_path / "tables.md").read_text())


def test_a_damaged_folder_is_named(run, tmp_path):
    assert "holds no run" in run(f"report {tmp_path}")[2]
    results = store(tmp_path, {"unsteered": [3, 4]}) / "results.jsonl"
    results.write_text(results.read_text().replace("\n{", "\n"))
    assert f"{results}: line 2 is damaged" in run(f"report {tmp_path}")[2]


def test_analyze(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    responses = ["<think>abcd\n\nWait</think>Wait\n\nx", "waiter\n\n\n\nhm", ""]
    Path("t").write_text(json.dumps([{"response": text} for text in responses]))
    found = json.loads(run("analyze t --json")[1])
    assert [found[name] for name in ("traces", "steps", "reflection_steps")] == [3, 4, 1]
    assert (found["traces_with_closing_tag"], found["reflection_share_of_thinking"]) == (1, 0.25)
    assert "Reflection steps: 2 " in run("analyze t --keyword hm --keyword abcd")[1]


def test_analyze_reads_the_public_traces(run, public_data):
    files = sorted((public_data / "traces").iterdir())
    found = [json.loads(run(f"analyze {file} --json")[1]) for file in files]
    assert [each["traces"] for each in found] == [150, 150, 160, 20, 3]
    assert found[-1]["traces_with_closing_tag"] == 0
