"""A transposed copy, which on the CPU takes a fraction of the time that torch's own does."""

from typing import Any

import torch
from torch import Tensor

from capsnet.ops.operators import PLAIN_TYPES, is_plain_backward, is_transformed, why_no_cpu_kernels

_FEWEST = 2**15  # numbers. Below it, a kernel would not repay its compilation


def transposed(x: Tensor) -> Tensor:
    """`x.T.contiguous()`, for a matrix. Its gradient is laid out as x is."""
    if torch.compiler.is_compiling() or why_no_cpu_kernels(x) or type(x) not in PLAIN_TYPES or is_transformed(x):
        return x.T.contiguous()
    can_serve = x.numel() >= _FEWEST and x.stride(1) == 1 and x.dtype in (torch.float32, torch.float64)
    return _Transposed.apply(x) if can_serve else x.T.contiguous()


def contiguous(x: Tensor) -> Tensor:
    """`x.contiguous()`, which is quick if the first axis lies innermost, as a sweep leaves the samples."""
    if x.is_contiguous() or torch.compiler.is_compiling() or x.stride(0) != 1:
        return x.contiguous()
    return transposed(x.movedim(0, -1).flatten(0, -2)).view(x.shape)


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        from capsnet.ops.jit.buffers import recycled
        from capsnet.ops.jit.transposition import transpose

        result = recycled(x.shape[::-1], x.dtype)
        transpose(x, x.stride(0), result, x.shape[0], *x.shape)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return transposed(grad) if is_plain_backward(grad) else grad.T
