"""The capsule non-linearity, and a capsule's direction and length. Kernels take one sweep over memory."""

from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.ops.checks import describe
from capsnet.ops.internals import is_plain_backward
from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Code, Kernel, Value, dot
from capsnet.ops.jit.runtime import parts_for, recycled
from capsnet.ops.operators import Trial, has_cpu_kernels, is_eager, verified, why_no_triton

_FEWEST = 2**13  # numbers. Below it, a kernel would not repay its compilation
_WIDEST = 32  # numbers in a capsule. Wider ones fill torch's own vectors
Capsule = list[Value]  # a result or a gradient that is a single number is a capsule of one

_GRAIN = 30_000


def squash(s: Tensor) -> Tensor:
    """Shrink each capsule (the last axis) to the length |s|² / (1 + |s|²), keeping its direction.

    The value and its derivatives are finite for every finite input, zero included.

    Args:
        s: Capsules, (..., D).

    Returns:
        Capsules of the same shape, each shorter than 1.
    """
    if not isinstance(s, Tensor) or not s.is_floating_point() or s.ndim == 0 or s.shape[-1] == 0:
        raise CapsnetError(f"squash needs floating-point capsules along the last axis, and got {describe(s)}.")
    if _prefers_kernels(s):
        return _OnCapsules.apply(partial(_run, emit_squash), _squashed, widened(s))[0].to(s.dtype)
    return squash_by_triton(widened(s)).to(s.dtype) if s.is_cuda and _suits_triton(s) else _squash(s)


def squash_by_triton(s: Tensor) -> Tensor:
    from capsnet.ops import squash_triton

    return _OnCapsules.apply(squash_triton.run, _squashed, s)[0]


def polar(s: Tensor) -> tuple[Tensor, Tensor]:
    """Each capsule's direction (..., D) and length (..., 1), in float32 or wider. Derivatives are finite at zero."""
    if not _prefers_kernels(s):
        return _polar(widened(s))
    return _OnCapsules.apply(partial(_run, emit_polar), _polar, widened(s))


def length_of(s: Tensor) -> Tensor:
    """The length that `polar` gives."""
    if not _prefers_kernels(s):
        return _length(widened(s))[0]
    return _OnCapsules.apply(partial(_run, emit_length), _length, widened(s))[0]


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _prefers_kernels(s: Tensor) -> bool:
    return has_cpu_kernels(s) and s.numel() >= _FEWEST and s.shape[-1] <= _WIDEST


def _suits_triton(s: Tensor) -> bool:
    width = s.shape[-1]
    if (
        not is_eager(s)
        or not s.numel()
        or width > _WIDEST
        or why_no_triton(s, torch.promote_types(s.dtype, torch.float32))
    ):
        return False
    trial = Trial(lambda x: squash_by_triton(3 * x["s"]), lambda x: _squash(3 * x["s"]), {"s": (131, width)})
    return verified(("squash", width), trial, s)


def _squashed(s: Tensor) -> tuple[Tensor]:
    return (_squash(s),)


def _length(s: Tensor) -> tuple[Tensor]:
    return ((s.square().sum(-1, keepdim=True) + 1e-12).sqrt(),)


def _polar(s: Tensor) -> tuple[Tensor, Tensor]:
    (lengths,) = _length(s)
    return s / lengths, lengths


def _squash(s: Tensor) -> Tensor:
    wide = widened(s)
    # The result is the same for any shrink. This one keeps the squares from overflowing.
    shrink = wide.detach().abs().amax(-1, keepdim=True).clamp(min=1).reciprocal()
    wide = wide * shrink
    square = (wide * wide).sum(-1, keepdim=True)
    length = (square + torch.finfo(wide.dtype).tiny ** 0.5).sqrt()
    return (wide * (length / (shrink * shrink + square))).to(s.dtype)


def emit_squash(s: Capsule, grad: Capsule | None = None) -> list[Capsule]:
    """The squashed capsule or, given its gradient, that of s."""
    one = s[0].like(1)
    shrink = one / reduce(Value.at_least, [x.call("fabs") for x in s], one)
    s = [x * shrink for x in s]
    square = dot(s, s)
    length, inverse = (square + torch.finfo(one.code.dtype).tiny ** 0.5).call("sqrt"), one / (shrink * shrink + square)
    scale = length * inverse
    if grad is None:
        return [[x * scale for x in s]]
    along, scale = dot(grad, s) * (one / length - 2 * scale) * inverse * shrink, scale * shrink
    return [[scale * g + along * x for g, x in zip(grad, s, strict=True)]]


def emit_length(s: Capsule, grad: Capsule | None = None) -> list[Capsule]:
    """The length or, given its gradient, that of s."""
    length = (dot(s, s) + 1e-12).call("sqrt")
    if grad is None:
        return [[length]]
    along = grad[0] / length
    return [[along * x for x in s]]


def emit_polar(s: Capsule, grad_direction: Capsule | None = None, grad_length: Capsule | None = None) -> list[Capsule]:
    """The direction and the length or, given their gradients, that of s."""
    ((length,),) = emit_length(s)
    inverse = length.like(1) / length
    direction = [x * inverse for x in s]
    if grad_direction is None or grad_length is None:
        return [direction, [length]]
    along = grad_length[0] - dot(grad_direction, direction) * inverse
    return [[inverse * g + along * x for g, x in zip(grad_direction, direction, strict=True)]]


class _OnCapsules(torch.autograd.Function):
    """Applies a kernel, which also takes its results' gradients. Higher derivatives go to its reference."""

    @staticmethod
    def forward(ctx: Any, function: Any, reference: Callable[..., Any], s: Tensor) -> tuple[Tensor, ...]:
        ctx.function, ctx.reference = function, reference
        ctx.save_for_backward(s)
        return function(s)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (s,) = ctx.saved_tensors
        if all(map(is_plain_backward, grads)):
            return None, None, *ctx.function(s, *grads)
        return None, None, *torch.func.vjp(ctx.reference, s)[1](grads)


def _run(function: Any, s: Tensor, *grads: Tensor) -> tuple[Tensor, ...]:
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
