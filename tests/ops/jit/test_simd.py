import math

import pytest
import torch

from capsnet.ops.jit.kernels import kernel, partition
from capsnet.ops.jit.simd import LANES, at, exp_nonpositive, load, maximum, splat, sqrt, store, vectors


@kernel
def arithmetic(part, parts, source, target, count):
    for k in range(*partition(count, part, parts)):
        x = load(at(source, 1), k * LANES)
        y = splat(source, 2)
        y += sqrt(maximum(x, 0)) * 3 - 1 / (x * x + 1)
        store(target, k * LANES, y)


@kernel
def exponential(part, parts, numbers, count):
    for k in range(count):
        vectors(numbers)[k] = exp_nonpositive(vectors(numbers)[k])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arithmetic_on_unaligned_vectors(dtype):
    source = torch.linspace(-3, 3, 5 * LANES + 1, dtype=dtype)
    target = torch.empty(5 * LANES, dtype=dtype)
    arithmetic(3, source, target, 5)
    x = source[1:]
    torch.testing.assert_close(target, 2 + x.relu().sqrt() * 3 - 1 / (x * x + 1))


def test_exponential_is_accurate_and_keeps_nan():
    x = torch.linspace(-60, 0, 1000 * LANES)
    y = x.clone()
    exponential(1, y, 1000)
    torch.testing.assert_close(y.double(), x.double().exp(), rtol=5e-7, atol=0)

    edges = torch.tensor([0, -61, -1e30, -math.inf, math.nan] + [0] * (LANES - 5))
    exponential(1, edges, 1)
    assert edges[:4].tolist() == [1, 0, 0, 0]
    assert edges[4].isnan()
