"""The sizes of one convolution."""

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
