import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from reflctrl.engine.local.cpu import int8, simd
from reflctrl.engine.local.cpu.linear import PackedLinear, PackedWeights


def linear(inputs, outputs, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Linear(inputs, outputs, dtype=dtype).requires_grad_(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_float_products(dtype):
    layer = linear(70, 45, dtype)
    packed = PackedLinear(layer, quantise=False)
    for rows in (*range(14), 50):
        x = torch.randn(rows, 70)
        x = x.to(dtype).float()  # some processors round their inputs to the weights' type
        torch.testing.assert_close(packed(x), x @ layer.weight.float().T + layer.bias.float())


@pytest.mark.parametrize("rows", [*range(1, 9), 50])
def test_int8_error_is_small_even_with_outliers(rows):
    layer, x = linear(700, 300), torch.randn(rows, 700)
    x[:, 3] *= 300
    assert PackedLinear(layer, quantise=True)(x).dist(layer(x)) < 0.03 * layer(x).norm()


def test_rough_weights_are_as_close_as_four_bits_allow():
    weight, x = linear(700, 300).weight, torch.randn(9, 700)
    product = torch.tensor(PackedWeights(weight, "rough").multiply(x.numpy())[:, :300])
    assert product.dist(x @ weight.T) < 0.12 * (x @ weight.T).norm()


def test_int8_sums_cannot_overflow():
    """The worst case: activations parallel to weights, flat or spiked before or after rotation."""
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(256)] for i in range(256)])
    shapes = torch.ones(256, 256).tril()[[0, 1, 3, 7, 31, 255]]
    rotated = shapes @ torch.tensor(hadamard * np.array(int8._SIGNS)).float()
    x = torch.cat([shapes, -shapes, rotated, -rotated, torch.randn(40, 256)])
    x /= x.norm(dim=1, keepdim=True)
    layer = nn.Linear(256, len(x), bias=False).requires_grad_(False)
    layer.weight[:] = x
    torch.testing.assert_close(PackedLinear(layer, True)(x), x @ x.T, atol=0.02, rtol=0)


@pytest.mark.parametrize("quantise", [False, True])
def test_a_row_does_not_depend_on_its_batch(quantise):
    packed, x = PackedLinear(linear(300, 40), quantise), torch.randn(20, 300)
    x[0] = 0
    assert torch.equal(packed(x), torch.cat([packed(row[None]) for row in x]))


@pytest.mark.parametrize("dropped", ["sse4a", "avx512bf16|avx512vnni", "avx512", "avx2|avx512"])
def test_on_processors_with_fewer_instructions(dropped, tmp_path):
    """SSE4a marks AMD. Without AVX2, the kernels take the portable branches, as they do on ARM."""
    features = [
        "-" + feature[1:] if re.match(dropped, feature[1:]) else feature
        for feature in sorted(simd.FEATURES)
    ]
    if set(features) == simd.FEATURES:
        pytest.skip("this processor lacks them anyway")
    logits = Path(__file__).with_name("test_engine_logits.py")
    tests = [
        __file__,
        logits,
        "-k",
        "test_kernels and not fewer or lower_precisions and llama-dtype0 or smollm3-dtype",
    ]
    environment = {"NUMBA_CPU_FEATURES": ",".join(features), "NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *tests], env=os.environ | environment, capture_output=True
    )
    assert result.returncode == 0, result.stdout.decode()
