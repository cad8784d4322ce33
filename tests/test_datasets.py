import csv
import json

import huggingface_hub.constants as hub
import pyarrow.parquet
import pytest

from reflctrl import ReflctrlError, Trace
from reflctrl.evaluation import datasets
from reflctrl.evaluation.datasets import load_dataset

ROWS = [
    {"question": 'Say "a, b"\nthen\tc', "answer": "004"},
    {"question": "é?", "answer": "NA"},
    {"question": "é?", "answer": "3,000"},
]
CHOICE = {"question": "Which?", "choices": ["1", "3", "8", "16"], "answer": 2}
CHOICE_PROMPT = (
    "Which?\nA. 1\nB. 3\nC. 8\nD. 16\nPlease reason step by step, and put your final answer "
    "(only the letter) within \\boxed{}."
)


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    else:
        lines = [rows] if path.suffix == ".json" else rows
        path.write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_every_format_gives_the_same_problems(tmp_path, suffix):
    problems = load_dataset(write(tmp_path / f"q.{suffix}", ROWS)).problems
    assert [p.gold for p in problems] == ["004", "NA", "3,000"]
    assert [p.prompt for p in problems] == [datasets.with_instruction(r["question"]) for r in ROWS]
    assert len({p.id for p in problems}) == 3  # a repeated question is not dropped


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.jsonl", json.dumps(CHOICE)),
        ("q.jsonl", json.dumps(CHOICE | {"answer": "(c)"})),
        ("q.csv", "question,option_a,option_b,option_c,option_d,answer\nWhich?,1,3,8,16,C"),
        ("q.csv", "Which?,1,3,8,16,C\n"),
        ("q.csv", "Question,A,B,C,D,Answer\r\nWhich?,1,3,8,16,C\r\n,,,,,\r\n"),
        ("q.tsv", 'question\tchoices\tanswer\nWhich?\t["1", "3", "8", "16"]\t8\n'),
    ],
)
def test_multiple_choice(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    (problem,) = load_dataset(tmp_path / name).problems
    assert (problem.prompt, problem.gold) == (CHOICE_PROMPT, "C")


@pytest.mark.parametrize(
    ("rows", "letters"),
    [
        ([(["True", "False"], True), (["True", "False"], False)], "AB"),
        ([([1, 2, 3, 4], 2), ([5, 6, 7, 8], 7)], "BC"),
        ([(["O", "A", "B", "AB"], "A"), (["O", "A", "B", "AB"], "AB")], "BD"),
        ([(["O", "A", "B", "AB"], "A"), (["1", "2", "3"], "C")], "AC"),
    ],
)
def test_a_files_answers_are_all_read_one_way(tmp_path, rows, letters):
    path = write(tmp_path / "q", [{"question": "?", "choices": c, "answer": a} for c, a in rows])
    assert "".join(problem.gold for problem in load_dataset(path).problems) == letters


def test_benchmarks_come_from_the_hub(tmp_path, monkeypatch):
    files = {
        "openai--gsm8k/main/test-00000-of-00001.parquet": {"question": "a", "answer": "x\n#### 1"},
        "openai--gsm8k/main/train-00000-of-00001.parquet": {"question": "b", "answer": "#### 2"},
        "HuggingFaceH4--MATH-500/test.jsonl": {"problem": "c", "solution": "s", "answer": "3"},
        "HuggingFaceH4--aime_2024/data/train-00000-of-00001.parquet": {
            "problem": "d",
            "solution": r"\boxed{5}",
            "answer": "025",
        },
        "cais--mmlu/formal_logic/test-00000-of-00001.parquet": CHOICE,
    }
    for name, row in files.items():
        repository, _, file = name.partition("/")
        root = tmp_path / f"datasets--{repository}"
        write(root / "snapshots" / ("0" * 40) / file, [row])
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs/main").write_text("0" * 40)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)

    names = ["gsm8k", "gsm8k:train", "math500", "aime24", "mmlu:formal_logic"]
    assert [load_dataset(name).problems[0].gold for name in names] == ["1", "2", "3", "025", "C"]
    assert datasets.read_questions("gsm8k") == ["b"]  # fitting never sees the test questions
    with pytest.raises(ReflctrlError, match=r"mmlu:nothing.*cais/mmlu"):
        load_dataset("mmlu:nothing")


def test_samples_grow_and_shards_part_them(tmp_path):
    data = load_dataset(
        write(tmp_path / "q", [{"question": f"{n}", "answer": n} for n in range(30)])
    )
    assert data.sample(5, 0) == data.sample(9, 0)[:5] != data.sample(5, 1)
    assert data.sample(None, 0) == data.sample(99, 0) != data.problems
    shards = [problem for index in (1, 2, 3) for problem in data.sample(10, 0, (index, 3))]
    assert len(shards) == 10 and set(shards) == set(data.sample(10, 0))


def test_the_public_files(public_data):
    sizes = {
        "gsm8k/test.jsonl": 990,
        "gsm8k/train.jsonl": 3000,
        "math500/test.jsonl": 400,
        "mmlu/formal_logic_test.csv": 126,
        "mmlu/high_school_computer_science_test.csv": 100,
        "mmlu/professional_accounting_test.csv": 282,
        "traces/gsm8k_qwq-32b.json": 150,
        "traces/gsm8k_smollm3-3b.jsonl": 160,
        "traces/math500_r1-distill-llama-8b.jsonl": 20,
    }
    for name, size in sizes.items():
        problems = load_dataset(public_data / name).problems
        assert len(problems) == size and max(len(p.gold) for p in problems) < 90, name
        assert {len(p.choices) for p in problems} == {4 * name.startswith("mmlu")}, name


def test_the_builtin_questions():
    assert len(set(datasets.builtin_questions())) == len(datasets.builtin_questions()) >= 200


@pytest.mark.parametrize(
    "text",
    [
        '{"question": "a\u2028b", "response": "c\\n\\nd"}\n',
        '\ufeff\r\n{" Problem": "a\u2028b", "full_response": "c\\r\\n\\r\\nd"}\r\n\r\n',
        json.dumps([{"question": "a\u2028b", "model_answer": "c\n\nd"}], indent=1),
    ],
)
def test_trace_files(tmp_path, text):
    (tmp_path / "t").write_bytes(text.encode())
    assert datasets.read_traces(tmp_path / "t") == [Trace("a\u2028b", "c\n\nd")]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("q", b"", "no rows"),
        ("q.csv", b"question,answer\n", "no rows"),
        ("q", b'{"question": "a"}\n{"question": ', "line 2: expected"),
        ("q", b'{"text": "b"}', "line 1 has no text in any of the fields question"),
        ("q", b'[{"question": "a", "answer": 1}, 3]', "row 2"),
        ("q", b'{"question": "a", "answer": NaN}', "no single answer"),
        ("q", b'{"question": "a", "answer": ["1", "2"]}', "no single answer"),
        ("q", b'{"question": "a", "answer": "", "solution": "Add."}', "no single answer"),
        ("q", b'{"question": "a", "solution": "%s"}' % (b"Add. " * 50), "box it or put it after"),
        ("q", b"\xff\xfe{", "UTF-8"),
        ("q.csv", b"question,answer\na,3,000\n", "line 2 has more cells"),
        ("q.csv", b'question,answer\n"a,1\nb,2\n', "bad quoting"),
        ("q.csv", b"question,answer,Answer\na,1,2\n", "two columns named 'answer'"),
        ("q.csv", b"question,a,b,c,answer\nq,2,1,0,1\n", "does not single out a choice"),
        ("q.parquet", b"PAR1", "as Parquet"),
    ],
)
def test_bad_files(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ReflctrlError, match=message):
        load_dataset(tmp_path / name)
