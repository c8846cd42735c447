"""The sizes of one convolution, and the layout and memory of its results."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from capsnet.ops.jit.buffers import recycled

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


def empty_output(x: Tensor, shape: Shape) -> Tensor:
    return _empty((shape.batch, shape.out_channels, *shape.out_size), output_strides(shape), x.dtype)


def empty_like(x: Tensor) -> Tensor:
    return _empty(x.shape, dense_strides(x), x.dtype)


def output_strides(shape: Shape) -> Sizes:
    return channels_last_strides(shape.out_channels, shape.out_size)


def dense_strides(x: Tensor) -> Sizes:
    return torch.empty_like(x, device="meta").stride()


def channels_last_strides(channels: int, size: Sequence[int]) -> Sizes:
    strides = [channels]
    for side in reversed(size):
        strides.insert(0, strides[0] * side)
    return (strides[0], 1, *strides[1:])


def with_strides(x: Tensor, strides: Sizes) -> Tensor:
    """x with these dense strides, copied only if its numbers lie in another order."""
    if x.stride() == strides:
        return x
    if all(size == 1 or old == new for size, old, new in zip(x.shape, x.stride(), strides, strict=True)):
        return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, strides)
    return _empty(x.shape, strides, x.dtype).copy_(x)


def _empty(size: Sequence[int], strides: Sizes, dtype: torch.dtype) -> Tensor:
    result = recycled(size, dtype)
    return result.as_strided_(size, strides)
