"""Tensors (B, ...) with the samples innermost, as the kernels read and write them.

In memory the samples are padded to whole blocks. The padding may hold anything, and no result depends on it.
"""

from functools import lru_cache
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from capsnet.ops.jit.buffers import recycled
from capsnet.ops.jit.transposition import transpose
from capsnet.ops.sweep.cpu.products import WIDTH


def padded(batch: int) -> int:
    return -(-batch // WIDTH) * WIDTH


def empty_samples_last(shape: tuple[int, ...], dtype: torch.dtype, count: int = 1) -> list[Tensor]:
    """So many tensors, which lie one after another in memory."""
    size, strides = _layout(shape)
    memory = recycled((count * size,), dtype)
    if count == 1:  # no view, so that autograd may add to it in place
        return [memory.as_strided_(shape, strides)]
    return [memory.as_strided(shape, strides, k * size) for k in range(count)]


def samples_last(x: Tensor) -> Tensor:
    """x, copied unless it lies so already."""
    shape, (size, strides) = x.shape, _layout(x.shape)
    fits = x.stride() == strides or all(n == 1 or a == b for n, a, b in zip(shape, x.stride(), strides, strict=True))
    if fits and (shape[0] % WIDTH == 0 or x.untyped_storage().nbytes() >= (x.storage_offset() + size) * x.itemsize):
        return x
    return copy_samples_last(empty_samples_last(shape, x.dtype)[0], x)


def copy_samples_last(target: Tensor, x: Tensor) -> Tensor:
    """`target.copy_(x)`, for a target with the samples innermost."""
    if not x.is_contiguous():
        return target.copy_(x)
    batch, size = x.shape[0], x.shape[1:].numel()
    transpose(x, size, target, padded(batch), batch, size)
    return target


@lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """The numbers in memory, and the strides."""
    *strides, size = accumulate(reversed(shape[1:]), mul, initial=padded(shape[0]))
    return size, (1, *reversed(strides))
