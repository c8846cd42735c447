"""A small convolution whose weights no longer change, with its bias and a ReLU, in one kernel.

It takes the Winograd path, and makes the weights' spectrum once. A first layer has too few channels for this, and is
summed directly.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.ops.checks import is_autocasting
from capsnet.ops.convolution import winograd
from capsnet.ops.convolution.winograd import FEWEST_LANES, ROWS, Layer, add_products, lanes_for
from capsnet.ops.jit.emitter import Code, Kernel, Variable
from capsnet.ops.jit.runtime import recycled
from capsnet.ops.operators import has_cpu_kernels

_MOST_DIRECT = 4  # channels


class FrozenConvolution:
    """relu(conv2d(x, weight, bias)) for inference, with a padding of (kernel - 1) // 2."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int) -> None:
        self.weight, self.bias = weight.contiguous(memory_format=torch.channels_last), bias.contiguous()
        self.layer = layer = Layer(weight.shape[1], len(weight), weight.shape[2], stride)
        self.is_direct, self.laid_out = layer.in_channels <= _MOST_DIRECT, None
        lanes = min(map(lanes_for, layer[1:2] if self.is_direct else layer[:2]))
        if layer[2:] in ((3, 1), (4, 2)) and lanes >= FEWEST_LANES and weight.is_cpu and weight.dtype == torch.float32:
            if self.is_direct:
                self.laid_out = winograd.in_panels(layer, weight.permute(2, 3, 1, 0).flatten(0, 2)[None])
            else:
                self.laid_out = winograd.spectrum_of(layer, weight)

    def __call__(self, x: Tensor) -> Tensor:
        layer, (batch, channels, height, width) = self.layer, x.shape
        fits = x.dtype == torch.float32 and channels == layer.in_channels and min(height, width) >= layer.stride
        if self.laid_out is None or not (fits and has_cpu_kernels(x)) or is_autocasting(x.device):
            return self.reference(x)
        size = height // layer.stride, width // layer.stride
        if not self.is_direct:
            return winograd.convolve(layer, x, self.laid_out, self.bias, (1, 1), size, relu=True)
        x = functional.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).contiguous()
        y = recycled((batch, *size, layer.out_channels), x.dtype)
        _direct(layer)(winograd.parts_of(layer, y), batch, height, width, x, y, self.laid_out, self.bias)
        return y.permute(0, 3, 1, 2)

    def reference(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, self.weight, self.bias, self.layer.stride, (self.layer.kernel - 1) // 2).relu_()


@cache
def _direct(layer: Layer) -> Kernel:
    """For an input that is already padded. Neighbouring pixels share each weight, and the last are repeated."""
    code, (channels, outputs, kernel, stride) = Code(torch.float32, lanes_for(layer.out_channels)), layer
    (batch, height, width), (x, y, weights, bias) = [code.integer() for _ in range(3)], [code.array() for _ in range(4)]
    rows, columns, pitch = height // stride, width // stride, (width + 2) * channels
    vectors = range(0, layer.panel, code.lanes)
    for row in code.loop(*code.share(batch * rows)):
        line = x.at((row // rows * (height + 2) + row % rows * stride) * pitch)
        for first in code.loop(0, outputs, layer.panel):
            for start in code.loop(0, columns, ROWS):
                own = [(start + n).at_most(columns - 1) for n in range(ROWS)]
                sums = {(n, v): Variable(bias[first + v]) for n in range(ROWS) for v in vectors}
                for down in code.loop(0, kernel):
                    lefts = [line.at(down * pitch + column * (stride * channels)) for column in own]
                    right = weights.at((first * kernel + down * layer.panel) * (kernel * channels))
                    add_products(sums, lefts, right, kernel * channels, layer.panel)
                for (n, v), total in sums.items():
                    y[(row * columns + own[n]) * outputs + first + v] = total.value.at_least(0)
    return code.compile()
