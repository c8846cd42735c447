"""The transform path: cut the map into tiles, and convolve each with a fast algorithm along every axis.

A strided convolution is a sum of unstrided ones, one for each phase: the taps and the inputs at one remainder modulo
the stride. The phases share their products, so they add up before the transform back. The work goes in blocks of tiles
and channels, so the buffers stay small whatever the input. No result is kept between calls, so none can be stale.
"""

import itertools
from collections.abc import Iterator

from torch import Tensor

from capsnet.ops.convolution.memory import empty_like, empty_output, with_strides
from capsnet.ops.convolution.shape import Gradients, Shape, Sizes
from capsnet.ops.convolution.spectra import collect, empty, multiply, spread
from capsnet.ops.convolution.tiling import Tiling, plan


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, relu_input: bool) -> Tensor:
    tiling = plan(shape)
    y = empty_output(x, shape)
    for block in _blocks(tiling.count, tiling.block_tiles):
        outputs = empty("outputs", tiling, len(block), shape.out_channels, x.dtype)
        for term, (channels, phase) in enumerate(_terms(tiling)):
            inputs = spread("inputs", tiling, phase, x[:, channels.start : channels.stop], block, relu=relu_input)
            taps = spread("taps", tiling, phase, weight.transpose(0, 1), channels)
            multiply(tiling, phase, inputs, taps, outputs, add=term > 0)
        collect("outputs", tiling, tiling.phases[0], outputs, y, block, bias=bias)
    return y


def backward(grad: Tensor, x: Tensor, weight: Tensor, shape: Shape, relu_input: bool, wanted: list[bool]) -> Gradients:
    """The forward pass's spectra are made again, since that is about as quick as storing them in fresh memory."""
    tiling = plan(shape)
    x_grad = _zero_unused(empty_like(x), tiling) if wanted[0] else None
    weight_grad = empty_like(weight) if wanted[1] else None
    if x_grad is not None and relu_input:
        x = with_strides(x, x_grad.stride())  # one offset finds both a gradient and its gate
    for block in _blocks(tiling.count, tiling.block_tiles):
        outputs = spread("outputs", tiling, tiling.phases[0], grad, block)
        for channels, phase in _terms(tiling):
            chosen = slice(channels.start, channels.stop)
            if x_grad is not None:
                taps = spread("taps", tiling, phase, weight[:, chosen], range(shape.out_channels))
                inputs = empty("inputs", tiling, len(block), len(channels), x.dtype)
                multiply(tiling, phase, outputs, taps, inputs)
                gate = x[:, chosen] if relu_input else None
                collect("inputs", tiling, phase, inputs, x_grad[:, chosen], block, gate=gate)
            if weight_grad is not None:
                inputs = spread("inputs", tiling, phase, x[:, chosen], block, relu=relu_input)
                taps = empty("taps", tiling, len(channels), shape.out_channels, x.dtype)
                multiply(tiling, phase, inputs.mT, outputs, taps)
                collect("taps", tiling, phase, taps, weight_grad.transpose(0, 1), channels, add=block.start > 0)
    return x_grad, weight_grad


def _blocks(count: int, most: int) -> Iterator[range]:
    return (range(start, min(start + most, count)) for start in range(0, count, most))


def _terms(tiling: Tiling) -> Iterator[tuple[range, Sizes]]:
    """The terms of the sum over input channels and phases. The first phase has every product."""
    return itertools.product(_blocks(tiling.shape.in_channels, tiling.block_channels), tiling.phases)


def _zero_unused(x_grad: Tensor, tiling: Tiling) -> Tensor:
    """No tile covers the inputs that no output depends on."""
    for dim, axis in enumerate(tiling.axes, 2):
        if axis.stride > axis.kernel:
            return x_grad.zero_()
        if axis.used < axis.size:
            x_grad.narrow(dim, axis.used, axis.size - axis.used).zero_()
    return x_grad
