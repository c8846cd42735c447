import os
import subprocess
import sys

import pytest
import torch

from capsnet import CapsnetError
from capsnet.nn import Convolution


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("bias", [True, False])
def test_starts_and_computes_like_pytorchs_own_layer(rank, bias):
    options = {"stride": 2, "padding": 1, "bias": bias}
    torch.manual_seed(0)
    ours = Convolution(rank, 3, 5, 4, relu_input=True, **options)
    torch.manual_seed(0)
    theirs = getattr(torch.nn, f"Conv{rank}d")(3, 5, 4, **options)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = torch.randn(2, 3, *[7] * rank)
    torch.testing.assert_close(ours(x), theirs(x.relu()))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((4, 1, 1, 3), {}, "rank must be"),
        ((2, 0, 1, 3), {}, "in_channels must be an integer from 1 up"),
        ((2, 1, 1, (3, 3, 3)), {}, "kernel_size must be"),
        ((2, 1, 1, 3), {"padding": -1}, "padding must be"),
        ((2, 1, 1, 3), {"backend": "fast"}, "fast"),
    ],
)
def test_bad_sizes_are_refused_when_it_is_built(arguments, options, message):
    with pytest.raises(CapsnetError, match=message):
        Convolution(*arguments, **options)


STRIDED_POINTS = """
import copy, torch
from capsnet import nn
torch.set_num_threads(2)
torch.manual_seed(0)
cases = [(nn.Convolution(2, n, 7, 1, stride=2), torch.randn(3, 6, 8, n).movedim(-1, 1)) for n in (1, 4)]
for kind in (nn.CapsuleTypeConv, nn.CapsuleTypeConvTranspose):
    for options in ({}, {"shared": False}, {"dilation": 2}):
        cases.append((kind(3, 4, 7, 1, 1, stride=2, backend="reference", **options), torch.randn(1, 6, 8, 3, 4)))
for layer, x in cases * 10:
    sides = [(layer, x), (copy.deepcopy(layer).double(), x.double())]
    found, wanted = (torch.autograd.grad(one(x).square().sum(), one.weight)[0] for one, x in sides)
    assert (found - wanted).norm() < 1e-4 * wanted.norm(), layer
"""


@pytest.mark.slow
def test_a_strided_kernel_of_one_tap_has_the_right_gradient_with_avx2():
    """oneDNN's own overruns a buffer, so this needs a process of its own."""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", STRIDED_POINTS], env=environment, check=True, timeout=120)
