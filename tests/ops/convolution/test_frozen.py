import pytest
import torch
from torch.nn import functional

from capsnet.ops.convolution import frozen, winograd
from tests.ops.routing.operands import poisoned_buffers, threads


def layer_and_exact(channels, outputs, kernel):
    weight, bias = torch.randn(outputs, channels, kernel, kernel) / kernel / channels**0.5, torch.randn(outputs)
    stride = 2 - kernel % 2

    def exact(x):
        return functional.conv2d(x.double(), weight.double(), bias.double(), stride, (kernel - 1) // 2).relu()

    return frozen.FrozenConvolution(weight, bias, stride), exact


@pytest.mark.parametrize(
    "layer", [(1, 16, 4), (3, 24, 3), (16, 32, 4), (24, 48, 4), (32, 72, 3), (64, 128, 3)], ids=str
)
@pytest.mark.parametrize("shape", [(1, 2, 2), (7, 3, 5), (2, 23, 38), (1, 4, 51)], ids=str)
def test_the_kernels_give_the_direct_sum(layer, shape, monkeypatch):
    (convolve, exact), x = layer_and_exact(*layer), torch.randn(shape[0], layer[0], *shape[1:])
    monkeypatch.setattr(winograd, "_GRAIN", 1)
    monkeypatch.setattr(convolve, "reference", None)
    with poisoned_buffers(), threads(3):
        torch.testing.assert_close(convolve(x).double(), exact(x), atol=3e-5, rtol=0)


def test_a_sample_gives_the_same_bits_in_any_batch():
    convolve, x = layer_and_exact(16, 16, 3)[0], torch.randn(9, 16, 6, 10)
    assert torch.equal(convolve(x)[4:5], convolve(x[4:5]))


@pytest.mark.parametrize("layer", [(16, 16, 1), (16, 12, 3), (5, 16, 4), (16, 16, 5)], ids=str)
def test_other_layers_go_to_torch(layer):
    (convolve, exact), x = layer_and_exact(*layer), torch.randn(2, layer[0], 9, 8)
    assert convolve.laid_out is None
    torch.testing.assert_close(convolve(x), exact(x).float())
