"""The sizes of one convolution, and the layout of its maps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Sizes = tuple[int, ...]
Gradients = tuple[Tensor | None, Tensor | None]  # of the input and of the weight, each only if it is wanted


class Shape(NamedTuple):
    """All that the choice of a path and its plan depend on."""

    batch: int
    in_channels: int
    out_channels: int
    size: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Sizes

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> "Shape":
        batch, channels, *size = x.shape
        return cls(batch, channels, weight.shape[0], tuple(size), tuple(weight.shape[2:]), (*stride,), (*padding,))

    @property
    def out_size(self) -> Sizes:
        axes = zip(self.size, self.kernel, self.stride, self.padding, strict=True)
        return tuple((size + 2 * pad - taps) // stride + 1 for size, taps, stride, pad in axes)

    @property
    def padded_size(self) -> Sizes:
        return tuple(size + 2 * pad for size, pad in zip(self.size, self.padding, strict=True))

    @property
    def multiply_adds(self) -> int:
        """In the direct sum."""
        return self.batch * self.in_channels * self.out_channels * math.prod(self.out_size) * math.prod(self.kernel)


def empty_channels_last(like: Tensor, batch: int, channels: int, size: Sizes) -> Tensor:
    """An uninitialised (batch, channels, *size) whose channels are adjacent in memory."""
    return like.new_empty_strided((batch, channels, *size), _channels_last_strides(channels, size))


def channels_last(x: Tensor) -> Tensor:
    """x with the strides of `empty_channels_last`, copied only if its numbers lie in another order."""
    strides = _channels_last_strides(x.shape[1], x.shape[2:])
    if x.stride() == strides:
        return x
    if x.movedim(1, -1).is_contiguous():
        return x.as_strided(x.shape, strides).detach()  # not a view, which an operator may not return
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _channels_last_strides(channels: int, size: Sizes) -> Sizes:
    strides = [channels]
    for side in reversed(size):
        strides.insert(0, strides[0] * side)
    return (strides[0], 1, *strides[1:])
