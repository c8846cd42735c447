"""Functions of one capsule on the CPU, each in one pass over memory. `squash` and `polar` have their references."""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.buffers import recycled
from capsnet.ops.jit.emitter import Code, Kernel, Value, total
from capsnet.ops.jit.threads import parts_for
from capsnet.ops.operators import is_plain_backward

Capsule = list[Value]  # a result or a gradient that is a single number is a capsule of one

_GRAIN = 30_000


def squash(s: Capsule, grad: Capsule | None = None) -> list[Capsule]:
    """The squashed capsule or, given its gradient, that of s."""
    one = s[0].like(1)
    shrink = one / reduce(Value.at_least, [x.call("fabs") for x in s], one)
    s = [x * shrink for x in s]
    square = _dot(s, s)
    length, inverse = (square + torch.finfo(one.code.dtype).tiny ** 0.5).call("sqrt"), one / (shrink * shrink + square)
    scale = length * inverse
    if grad is None:
        return [[x * scale for x in s]]
    along, scale = _dot(grad, s) * (one / length - 2 * scale) * inverse * shrink, scale * shrink
    return [[scale * g + along * x for g, x in zip(grad, s, strict=True)]]


def polar(s: Capsule, grad_direction: Capsule | None = None, grad_length: Capsule | None = None) -> list[Capsule]:
    """The direction and the length or, given their gradients, that of s."""
    length = (_dot(s, s) + 1e-12).call("sqrt")
    inverse = length.like(1) / length
    direction = [x * inverse for x in s]
    if grad_direction is None or grad_length is None:
        return [direction, [length]]
    along = grad_length[0] - _dot(grad_direction, direction) * inverse
    return [[inverse * g + along * x for g, x in zip(grad_direction, direction, strict=True)]]


def _dot(x: Capsule, y: Capsule) -> Value:
    return total([a * b for a, b in zip(x, y, strict=True)])


class OnCapsules(torch.autograd.Function):
    """Applies `squash` or `polar`. Higher derivatives go to its reference, which returns a tuple too."""

    @staticmethod
    def forward(ctx: Any, function: Any, reference: Callable[..., Any], s: Tensor) -> tuple[Tensor, ...]:
        ctx.function, ctx.reference = function, reference
        ctx.save_for_backward(s)
        return run(function, s)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (s,) = ctx.saved_tensors
        if all(map(is_plain_backward, grads)):
            return None, None, *run(ctx.function, s, *grads)
        return None, None, *torch.func.vjp(ctx.reference, s)[1](grads)


def run(function: Any, s: Tensor, *grads: Tensor) -> tuple[Tensor, ...]:
    """Capsules that lie with the first axis innermost, as a sweep leaves them, stay so and fill whole vectors."""
    shape = s.shape
    is_across = shape[0] % LANES == 0 and s.stride(0) == 1 and s.ndim > 1 and s.movedim(0, -1).is_contiguous()
    inner = shape[0] if is_across else 1

    def empty(width: int) -> Tensor:
        if is_across:
            return recycled((*shape[1:-1], width, shape[0]), s.dtype).movedim(-1, 0).detach()
        return recycled((*shape[:-1], width), s.dtype)

    s = s if is_across else s.contiguous()
    operands = [
        s,
        *[x if x.stride() == s.stride() and x.shape == shape else empty(x.shape[-1]).copy_(x) for x in grads],
    ]
    kernel, widths = _kernel(function, s.dtype, tuple([x.shape[-1] for x in operands]), LANES if is_across else 1)
    results = tuple(map(empty, widths))
    kernel(parts_for(shape.numel(), _GRAIN), shape[:-1].numel() // inner, inner, *operands, *results)
    return results


@cache
def _kernel(function: Any, dtype: torch.dtype, widths: tuple[int, ...], lanes: int) -> tuple[Kernel, list[int]]:
    """The kernel for tensors (outer, width, inner), and the widths of its results."""
    code = Code(dtype, lanes)
    outer, inner = code.integer(), code.integer()
    inner = inner if lanes > 1 else inner.like(1)
    for row in code.loop(*code.share(outer)):
        for column in code.loop(0, inner, lanes):
            arrays = [(code.array().at(row * width * inner + column), width) for width in widths]
            results = function(*[[x[inner * d] for d in range(width)] for x, width in arrays])
            for capsule in results:
                target = code.array().at(row * len(capsule) * inner + column)
                for d, value in enumerate(capsule):
                    target[inner * d] = value
    return code.compile(), [len(capsule) for capsule in results]
