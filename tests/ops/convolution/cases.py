"""Convolutions to test on, and their results in float64 by PyTorch's own functions."""

from typing import NamedTuple

import torch

from capsnet.ops.convolution import convolution


class Case(NamedTuple):
    batch: int
    in_channels: int
    out_channels: int
    size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    def operands(self):
        """x, the weight and the bias, the same on every call."""
        generator = torch.Generator().manual_seed(0)
        shapes = [(self.batch, self.in_channels, *self.size), (self.out_channels, self.in_channels, *self.kernel)]
        return [torch.randn(shape, generator=generator).requires_grad_() for shape in (*shapes, self.out_channels)]

    def function(self, backend, relu_input=True):
        options = {"stride": self.stride, "padding": self.padding, "relu_input": relu_input, "backend": backend}
        return lambda *operands: convolution(*operands, **options)

    def exact(self, operands, relu_input=True):
        """What `results` should give."""
        direct = getattr(torch.nn.functional, f"conv{len(self.size)}d")

        def function(x, weight, bias=None):
            return direct(x.relu() if relu_input else x, weight, bias, self.stride, self.padding)

        return results(function, [x.detach().double().requires_grad_() for x in operands])


SMALL = Case(5, 18, 20, (9, 10), (3, 5), (1, 2), (1, 0))
PRIMARY = Case(48, 32, 128, (20, 20), (9, 9), (2, 2), (0, 0))  # large enough for `auto` to take the transform path


def upstream(y):
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)


def results(function, operands):
    """The output, then every gradient."""
    y = function(*operands)
    return [y.detach(), *torch.autograd.grad(y, operands, upstream(y))]


def assert_close(found, wanted, tolerance=1e-5):
    """The largest error, as a share of the largest value, so that one wrong entry cannot hide."""
    for index, (x, y) in enumerate(zip(found, wanted, strict=True)):
        assert x.shape == y.shape
        assert (x - y).abs().max() <= tolerance * y.abs().max(), f"result {index}"
