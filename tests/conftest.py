import json
import os
import sys
from pathlib import Path

import pytest
import torch

from reflctrl.cli import main
from reflctrl.evaluation.paper import MMLU

# Triton reads this when it is first imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command, and gives its exit status, stdout and stderr."""

    def run(command):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["reflctrl", *command.split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def solver_files(tmp_path_factory):
    """A model that is right half of the time, a direction, and benchmarks for it."""
    import tiny  # only now that Triton's setting is in place

    folder = tmp_path_factory.mktemp("solver")
    for name, seed in (("model", 0), ("other", 1)):
        tiny.save(folder / name, tiny.solver(seed), tiny.tokenizer(words=tiny.SOLVER_WORDS))
        tiny.direction(seed).save(folder / f"{name}.direction")
    for name in ("gsm8k/test", "gsm8k/train", "math500/test"):
        rows = (
            {"question": f"{name} {n}", "answer": "1"} for n in range(80 if "train" in name else 40)
        )
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "mmlu").mkdir()
    for subject in (name.removeprefix("mmlu:") for name in MMLU):
        rows = (f"{subject} {n},1,2,3,4,A\n" for n in range(4))
        (folder / f"mmlu/{subject}_test.csv").write_text("".join(rows))
    return folder


@pytest.fixture
def solver(solver_files, tmp_path, monkeypatch):
    """Works in a new folder that holds those files, and gives the options for the model."""
    for path in solver_files.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    return "--model model --direction model.direction --max-tokens 40"


@pytest.fixture
def public_data():
    folder = Path(__file__).parents[2] / "shared/data"
    if not folder.is_dir():
        pytest.skip("the public benchmarks and traces are not beside this checkout")
    return folder
