"""What NVIDIA GPUs run. Without one, Triton interprets kernels and a stand-in replays graphs."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import tiny
import torch
from test_engine_batching import CONTROLS, QUESTIONS
from test_engine_logits import assert_matches_transformers
from test_gate import EXIT, seeker
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reflctrl import Control
from reflctrl.engine.job import Job
from reflctrl.engine.local import runners, setup
from reflctrl.engine.local.attention import Scoring, TorchCache
from reflctrl.engine.local.batch import Batch
from reflctrl.engine.local.cuda.graphs import Graphs

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
DENSE = sorted(runners.PAGED_FAMILIES - {"mixtral", "qwen3_moe", "glm4_moe", "gpt_oss"})
attention = pytest.importorskip("reflctrl.engine.local.cuda.attention")


class Recording(TorchDispatchMode):
    """As a graph does, it repeats operators on the same memory, and cannot ask for a value."""

    SYNCS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "item")

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in self.SYNCS
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            again = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def captures(monkeypatch):
    """Makes engines take the CUDA path. Lists the graphs that they capture."""
    made, recording, capture = [], [], Graphs._capture

    class Launches:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            def launch(*args):
                with torch.utils._python_dispatch._disable_current_modes():
                    self.kernel[grid](*args)
                for each in recording:
                    each.calls.append((self.kernel[grid], args, {}, None))

            return launch

    def stand_in(_graphs, run):
        run()
        with Recording() as graph:
            recording.append(graph)
            outputs = run()
            recording.clear()
        return outputs, graph.replay

    def counted(*given):
        made.append((capture if HAS_GPU else stand_in)(*given))
        return made[-1]

    monkeypatch.setattr(Graphs, "_capture", counted)
    if not HAS_GPU:
        for name in ("_store", "_attend"):
            monkeypatch.setattr(attention, name, Launches(getattr(attention, name)))
        monkeypatch.setattr(attention, "_MOST_PARTS", 1)  # the interpreter is slow
        monkeypatch.setattr(
            setup, "_on_cpu", lambda *a: setup.Backend(attention.TritonCache, 1024, graphs=a[3])
        )
    return made


def use_reference_attention(monkeypatch):
    """Shapes that do not depend on lengths, like the kernel's, and far quicker to interpret."""

    def attend(cache, queries, batch, scoring):
        tables, positions = batch.tables[batch.owners], batch.positions[:, None]
        return cache._attend_alike(queries[:, None], positions, tables, scoring)[:, 0]

    if not HAS_GPU:
        monkeypatch.setattr(attention.TritonCache, "attend", attend)
        monkeypatch.delattr(attention.TritonCache, "store")


@pytest.mark.parametrize(
    "scoring",
    [
        Scoring(0.2, None, None, None),
        Scoring(0.3, 40, 2.0, None),
        Scoring(0.2, 7, None, torch.linspace(-2, 3, 10, device=DEVICE)),
    ],
)
@pytest.mark.parametrize("most_parts", [1, 3])
def test_the_kernels_equal_plain_torch(monkeypatch, scoring, most_parts):
    monkeypatch.setattr(attention, "_MOST_PARTS", most_parts)
    spans, tables = [range(1), range(30, 34), range(150, 151)], torch.randperm(15).view(3, 5)
    positions = torch.tensor([position for span in spans for position in span])
    owners = torch.tensor([0, 1, 1, 1, 1, 2])
    batch = Batch(spans, owners, positions, owners, tables, owners).to(DEVICE)
    # Neither the size nor the group of 5 heads is a power of two.
    queries, keys, values = (torch.randn(6, heads, 24, device=DEVICE) for heads in (10, 2, 2))
    earlier, outputs = torch.randn(2, 15, 2, 32, 24, device=DEVICE), []
    for kind in (TorchCache, attention.TritonCache):
        cache = kind(keys, (torch.float32, torch.float32), 15)
        cache.keys, cache.values = earlier.clone()
        cache.store(keys, values, batch)
        outputs.append(cache.attend(queries, batch, scoring))
    torch.testing.assert_close(*outputs)


def test_kernels_and_graphs_together_give_transformers_logits(captures):
    def build():  # one head keeps the interpreter quick
        return tiny.model(num_key_value_heads=1)

    assert_matches_transformers(tiny.reasoner(build(), device=DEVICE), build(), [Control(-1)])
    assert captures


@pytest.mark.parametrize("family", DENSE)
def test_graphs_give_transformers_logits(captures, monkeypatch, family):
    use_reference_attention(monkeypatch)
    reasoner = tiny.reasoner(tiny.model(family), device=DEVICE)
    controls = [Control(), Control(-1), Control(0.5, where="all-token")]
    assert_matches_transformers(reasoner, tiny.model(family), controls)
    assert captures


def test_graphs_follow_steering_capture_and_a_growing_cache(request, monkeypatch):
    def run(reasoner):
        requests = reasoner.requests(QUESTIONS, control=CONTROLS, max_tokens=90, seed=1)
        job = Job(reasoner.engine, [replace(each, capture="sentence-end") for each in requests])
        tokens, sums = [[] for _ in requests], {}
        for index, update in job:
            tokens[index] += update.tokens
            sums |= {(index, k): float(v.sum()) for k, v in update.activations.items()}
        return tokens, sums

    tokens, sums = run(tiny.reasoner(tiny.talker()))
    captures = request.getfixturevalue("captures")
    use_reference_attention(monkeypatch)
    monkeypatch.setattr(runners, "_LEAST_GROWTH", 1)
    replayed_tokens, replayed_sums = run(tiny.reasoner(tiny.talker(), device=DEVICE))
    assert replayed_tokens == tokens
    assert replayed_sums == pytest.approx(sums, abs=0.01)
    assert 1 < len(captures) < 45


def test_the_gate_runs_inside_graphs(request, monkeypatch):
    def run(reasoner):
        responses = reasoner.generate(QUESTIONS, control=EXIT, max_tokens=40, seed=1)
        return [r.thinking for r in responses], [n for r in responses for n in r.settled if n]

    texts, readings = run(seeker())
    captures = request.getfixturevalue("captures")
    use_reference_attention(monkeypatch)
    assert run(seeker(device=DEVICE)) == (texts, pytest.approx(readings, abs=1e-4))
    assert captures and min(readings) < 0.5 < max(readings)


def test_the_kernels_compile_for_a_gpu(tmp_path):
    script = """
import triton
from triton.backends.compiler import GPUTarget
from reflctrl.engine.local.cuda import attention

kinds = dict.fromkeys(["tables", "owners", "positions"], "*i64")
kinds |= dict(outputs="*fp32", masses="*fp32", scale="fp32", window="i32", table_stride="i32")
sizes = dict(SOFTCAP=30.0, GROUP=5, SIZE=128, BLOCK=32, GROUP_TILE=16, SIZE_TILE=128)
for kernel in (attention._store, attention._attend):
    names = kernel.arg_names
    signature = {n: "constexpr" if n in sizes else kinds.get(n, "*bf16") for n in names}
    constants = {name: sizes[name] for name in names if name in sizes}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
