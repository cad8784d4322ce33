import os
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import save_file

from reflctrl import Control, Direction, ReflctrlError
from reflctrl.steering.control import default_layers
from reflctrl.steering.direction import Probe
from reflctrl.steering.identity import Identity


def named(name, seed):
    model = tiny.model(seed=seed)
    model.name_or_path = name
    return model


@pytest.fixture
def fitted():
    return replace(tiny.direction(), model=Identity.of(named("first", 0)), fit={"traces": 3})


def test_a_file_round_trips(fitted, tmp_path):
    fitted.save(tmp_path / "d")
    loaded = Direction.load(tmp_path / "d")
    assert torch.equal(loaded.attn, fitted.attn) and torch.equal(loaded.mlp, fitted.mlp)
    assert (loaded.model, loaded.fit) == (fitted.model, fitted.fit)


def test_a_version_1_file_opens():
    direction = Direction.load(Path(__file__).parent / "fixtures/direction-v1.safetensors")
    assert direction.attn.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert direction.mlp.tolist() == [[-1, -2, -3], [-4, -5, -6]]
    assert direction.model == Identity("example/model", {"embedding": [0.5, -0.25]})
    assert direction.fit == {"keywords": ["wait"], "traces": 2}


def test_a_version_2_file_opens():
    direction = Direction.load(Path(__file__).parent / "fixtures/direction-v2.safetensors")
    assert direction.attn.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert direction.probe == Probe((0.5, -1.0, 2.0, 0.25), -3.0)


def test_a_version_3_file_opens():
    direction = Direction.load(Path(__file__).parent / "fixtures/direction-v3.safetensors")
    assert direction.sentence.flatten().tolist() == list(range(12))
    assert (direction.gate.depth, direction.gate.bias) == (1, -0.5)
    assert direction.gate.weights.tolist() == [7, 8, 9]
    low = Control(
        where="sentence", layers=[1], settled_strength=-1, exit_above=0.75, end_loops=True
    )
    assert (direction.efforts, direction.tuning) == ({"low": low}, {"held_out_questions": 2})


def test_damage_to_a_level_is_noticed(tmp_path):
    tiny.tuned().save(path := tmp_path / "d")
    path.write_bytes(path.read_bytes().replace(b" 0.9,", b" 0.1,"))
    with pytest.raises(ReflctrlError, match="checksum"):
        Direction.load(path)


def test_bare_tensors_open(tmp_path):
    save_file({"attn": torch.ones(2, 3), "mlp": torch.zeros(2, 3).half()}, tmp_path / "d")
    assert Direction.load(tmp_path / "d").mlp.dtype == torch.float32


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-10],
        lambda data: data[:-3] + bytes([data[-3] ^ 1]) + data[-2:],
        lambda data: data.replace(b'"attn"', b'"nope"'),
        lambda data: data.replace(b"samples", b"damaged"),
        lambda data: data.replace(b"embedding", b"embeddinh"),
        lambda data: b"\x80\x04 a pickle",
    ],
)
def test_a_damaged_file_is_refused(fitted, tmp_path, damage):
    path = tmp_path / "d"
    fitted.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ReflctrlError, match=f"cannot read {path} as a direction file"):
        Direction.load(path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    save_file({"other": torch.ones(1)}, tmp_path / "d", {"format_version": "99"})
    with pytest.raises(ReflctrlError, match="version 99; upgrade"):
        Direction.load(tmp_path / "d")


def test_a_failed_write_keeps_the_old_file(fitted, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "d").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ReflctrlError, match="No space left"):
        fitted.save(tmp_path / "d")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_bad_tensors_are_refused():
    with pytest.raises(ReflctrlError, match="must both be"):
        Direction(torch.ones(2, 3), torch.ones(2, 4))
    with pytest.raises(ReflctrlError, match="not finite"):
        Direction(torch.ones(2, 3), torch.full((2, 3), torch.nan))


def test_another_model_of_the_same_shape_is_refused(fitted):
    other = named("second", 1)
    with pytest.raises(ReflctrlError, match=r"first.*second.*allow_other_model=True"):
        fitted.suiting(other)
    assert fitted.suiting(other, allow_other_model=True) is fitted


def test_another_shape_cannot_be_allowed(fitted):
    with pytest.raises(ReflctrlError, match=r"first.*\[4, 48\].*\[2, 48\]"):
        fitted.suiting(tiny.model(num_hidden_layers=2), allow_other_model=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_renamed_or_recast_model_is_the_same_model(fitted, dtype):
    assert fitted.model.matches(Identity.of(named("a/copy", 0).to(dtype)))


def test_default_layers():
    assert [default_layers(n) for n in (36, 24, 12, 2)] == [
        range(6, 30),
        range(6, 18),
        range(3, 9),
        range(2),
    ]
