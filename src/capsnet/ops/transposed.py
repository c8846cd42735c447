"""Copies in another order, which on the CPU take a fraction of the time that torch's own do."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from capsnet.ops.internals import is_plain_backward
from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Code, Kernel, transposed_square
from capsnet.ops.jit.runtime import parts_for, recycled
from capsnet.ops.operators import has_cpu_kernels

_FEWEST = 2**15  # numbers. Below it, a kernel would not repay its compilation
_GRAIN = 30_000


def transposed(x: Tensor) -> Tensor:
    """`x.T.contiguous()`, for a matrix. Its gradient is laid out as x is."""
    if not has_cpu_kernels(x):
        return x.T.contiguous()
    can_serve = x.numel() >= _FEWEST and x.stride(1) == 1 and x.dtype in (torch.float32, torch.float64)
    return _Transposed.apply(x) if can_serve else x.T.contiguous()


def contiguous(x: Tensor) -> Tensor:
    """`x.contiguous()`, which is quick if the first axis lies innermost, as a sweep leaves the samples."""
    if x.is_contiguous() or torch.compiler.is_compiling() or x.stride(0) != 1:
        return x.contiguous()
    return transposed(x.movedim(0, -1).flatten(0, -2)).view(x.shape)


def rows_of(x: Tensor, rows: Tensor) -> Tensor:
    """`x.index_select(0, rows)`, for a matrix. Most of that one's time goes on touching fresh memory."""
    return _Rows.apply(x, rows) if has_cpu_kernels(x) else x.index_select(0, rows)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = x.shape
        return torch.index_select(x, 0, rows, out=recycled((len(rows), x.shape[1]), x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        zeros = recycled(ctx.shape, grad.dtype).zero_() if is_plain_backward(grad) else grad.new_zeros(ctx.shape)
        return zeros.index_add_(0, ctx.saved_tensors[0], grad), None


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = recycled(x.shape[::-1], x.dtype)
        transpose(x, x.stride(0), result, x.shape[0], *x.shape)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return transposed(grad) if is_plain_backward(grad) else grad.T


def transpose(source: Tensor, source_step: int, target: Tensor, target_step: int, rows: int, columns: int) -> None:
    """target[column, row] = source[row, column]. A step is the distance from one row to the next."""
    parts = parts_for(rows * columns, _GRAIN)
    _transposition(source.dtype, rows > columns)(parts, source, source_step, target, target_step, rows, columns)


@cache
def _transposition(dtype: torch.dtype, is_tall: bool) -> Kernel:
    """The parts share out the longer side, which is the outer loop."""
    code = Code(dtype, LANES)
    source, source_step, target, target_step = code.array(), code.integer(), code.array(), code.integer()
    sides = [code.integer(), code.integer()]
    longer, shorter = sides if is_tall else reversed(sides)
    start, stop = code.share((longer + (LANES - 1)) // LANES)
    for outer in code.loop(start * LANES, stop * LANES, LANES):
        for inner in code.loop(0, shorter, LANES):
            top, left = (outer, inner) if is_tall else (inner, outer)
            origin, to = source.at(top * source_step + left), target.at(left * target_step + top)
            height, width = (sides[0] - top).at_most(LANES), (sides[1] - left).at_most(LANES)
            is_whole = height * width // LANES**2
            for _ in code.loop(0, is_whole):
                for k in range(LANES):  # no processor follows a stream for each of hundreds of rows
                    (to if is_tall else origin).prefetch((target_step if is_tall else source_step) * k + 32)
                for k, line in enumerate(transposed_square([origin[source_step * k] for k in range(LANES)])):
                    to[target_step * k] = line
            for row in code.loop(0, height * (1 - is_whole)):
                for column in code.loop(0, width):
                    to[column * target_step + row] = origin.read(row * source_step + column, 1)
    return code.compile()
