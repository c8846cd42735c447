"""The capsule non-linearity, and a capsule's direction and length."""

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.ops.checks import describe
from capsnet.ops.operators import PLAIN_TYPES, is_transformed, why_no_cpu_kernels

_FEWEST = 2**13  # numbers. Below it, a kernel would not repay its compilation
_WIDEST = 32  # numbers in a capsule. Wider ones fill torch's own vectors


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
    if not _prefers_kernels(s):
        return _squash(s)
    from capsnet.ops import capsule_kernels as kernels

    return kernels.OnCapsules.apply(kernels.squash, lambda s: (_squash(s),), widened(s))[0].to(s.dtype)


def polar(s: Tensor) -> tuple[Tensor, Tensor]:
    """Each capsule's direction (..., D) and length (..., 1), in float32 or wider. Derivatives are finite at zero."""
    if not _prefers_kernels(s):
        return _polar(widened(s))
    from capsnet.ops import capsule_kernels as kernels

    return kernels.OnCapsules.apply(kernels.polar, _polar, widened(s))


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _prefers_kernels(s: Tensor) -> bool:
    if torch.compiler.is_compiling() or why_no_cpu_kernels(s) or type(s) not in PLAIN_TYPES or is_transformed(s):
        return False
    return s.numel() >= _FEWEST and s.shape[-1] <= _WIDEST


def _polar(s: Tensor) -> tuple[Tensor, Tensor]:
    lengths = (s.square().sum(-1, keepdim=True) + 1e-12).sqrt()
    return s / lengths, lengths


def _squash(s: Tensor) -> Tensor:
    wide = widened(s)
    # The result is the same for any shrink. This one keeps the squares from overflowing.
    shrink = wide.detach().abs().amax(-1, keepdim=True).clamp(min=1).reciprocal()
    wide = wide * shrink
    square = (wide * wide).sum(-1, keepdim=True)
    length = (square + torch.finfo(wide.dtype).tiny ** 0.5).sqrt()
    return (wide * (length / (shrink * shrink + square))).to(s.dtype)
