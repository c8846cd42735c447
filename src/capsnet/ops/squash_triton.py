"""The squash on NVIDIA cards: one launch each way, where torch operations take thirty."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from capsnet.ops.operators import launch

_NUMBERS = 1024  # that a program holds
_LEAST_SQUARE = tl.constexpr(torch.finfo(torch.float32).tiny ** 0.5)


def run(s: Tensor, grad: Tensor | None = None) -> tuple[Tensor]:
    """The squashed capsules or, given their gradient, that of s."""
    s, width = s.contiguous(), s.shape[-1]
    result, padded = s.new_empty(s.shape), triton.next_power_of_2(width)
    count, rows = s.numel() // width, _NUMBERS // padded
    operands = s, s if grad is None else grad.contiguous(), result
    launch(_squash, triton.cdiv(count, rows), s, *operands, count, width, padded, rows, grad is None, warps=4, stages=1)
    return (result,)


@triton.jit(do_not_specialize=["count"])
def _squash(
    capsules: tl.tensor, grads: tl.tensor, results: tl.tensor, count: int,
    width: tl.constexpr, padded: tl.constexpr, rows: tl.constexpr, is_forward: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None], tl.arange(0, padded)[None, :]
    places, inside = row * width + column, (row < count) & (column < width)
    s = tl.load(capsules + places, inside, other=0.0)
    shrink = 1 / tl.maximum(tl.max(tl.abs(s), 1, keep_dims=True), 1.0)
    s *= shrink
    square = tl.sum(s * s, 1, keep_dims=True)
    length, inverse = tl.sqrt(square + _LEAST_SQUARE), 1 / (shrink * shrink + square)
    scale = length * inverse
    if is_forward:
        tl.store(results + places, s * scale, inside)
    else:
        grad = tl.load(grads + places, inside, other=0.0)
        along = tl.sum(grad * s, 1, keep_dims=True) * (1 / length - 2 * scale) * inverse
        tl.store(results + places, shrink * (scale * grad + along * s), inside)
