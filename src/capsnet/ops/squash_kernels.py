"""The squash on the CPU, in one pass over memory each way. `ops.squash` has the reference."""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Code, Kernel, Value, total
from capsnet.ops.jit.threads import parts_for
from capsnet.ops.operators import is_plain_backward

_GRAIN = 30_000


class FusedSquash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Tensor, reference: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.reference = reference
        ctx.save_for_backward(s)
        return run(s)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (s,) = ctx.saved_tensors
        return run(s, grad) if is_plain_backward(grad) else torch.func.vjp(ctx.reference, s)[1](grad)[0], None


def run(s: Tensor, *grads: Tensor) -> Tensor:
    """The squashed capsules or, given their gradient, that of s.

    Capsules that lie with the first axis innermost, as a sweep leaves them, stay so and fill whole vectors.
    """
    is_across = s.ndim > 1 and len(s) % LANES == 0 and not s.is_contiguous() and s.movedim(0, -1).is_contiguous()
    operands = [x.movedim(0, -1).contiguous() if is_across else x.contiguous() for x in (s, *grads)]
    result = torch.empty_like(s) if is_across else s.new_empty(s.shape)
    dim, inner = s.shape[-1], len(s) if is_across else 1
    kernel = _kernel(s.dtype, dim, LANES if is_across else 1, bool(grads))
    kernel(parts_for(s.numel(), _GRAIN), s.numel() // (dim * inner), inner, result, *operands)
    return result


@cache
def _kernel(dtype: torch.dtype, dim: int, lanes: int, backward: bool) -> Kernel:
    """For tensors (outer, dim, inner)."""
    code = Code(dtype, lanes)
    outer, inner = code.integer(), code.integer()
    result, *operands = (code.array() for _ in range(2 + backward))
    inner = inner if lanes > 1 else inner.like(1)
    for row in code.loop(*code.share(outer)):
        for column in code.loop(0, inner, lanes):
            places = [(row * dim + d) * inner + column for d in range(dim)]
            values = _squash(*[[x[place] for place in places] for x in operands])
            for place, value in zip(places, values, strict=True):
                result[place] = value
    return code.compile()


def _squash(s: list[Value], grad: list[Value] | None = None) -> list[Value]:
    """The squashed capsule or, given its gradient, that of s."""
    one = s[0].like(1)
    shrink = one / reduce(Value.at_least, [x.call("fabs") for x in s], one)
    s = [x * shrink for x in s]
    square = total([x * x for x in s])
    length, inverse = (square + torch.finfo(one.code.dtype).tiny ** 0.5).call("sqrt"), one / (shrink * shrink + square)
    scale = length * inverse
    if grad is None:
        return [x * scale for x in s]
    along = total([g * x for g, x in zip(grad, s, strict=True)]) * (one / length - 2 * scale) * inverse * shrink
    scale = scale * shrink
    return [scale * g + along * x for g, x in zip(grad, s, strict=True)]
