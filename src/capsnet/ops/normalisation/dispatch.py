"""The choice between PyTorch's own operations and the kernels, and the kernels' derivatives.

The kernels give the value and the first backward derivative. Higher derivatives go to the reference.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from capsnet.ops.jit.buffers import recycled
from capsnet.ops.normalisation import reference
from capsnet.ops.operators import PLAIN_TYPES, is_plain_backward, is_transformed, why_no_cpu_kernels

_FEWEST_VALUES = 2**15  # in a smaller map, the calls cost more than the sweeps
_MOST_CHANNELS = 512
_PARTS = 16  # fixed, so that the sums do not depend on the number of threads


def batch_norm_activation(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor,
    momentum: float, eps: float, activation: str,
) -> Tensor:  # fmt: skip
    """Normalise x (B, C, *size) by its own statistics, move the running `mean` and `variance`, and activate it.

    `activation` is "relu", "silu" or "none".
    """
    vectors = (weight, bias, mean, variance)
    fit = all(v.dtype == torch.float32 and v.is_cpu and v.shape == x.shape[1:2] and v.is_contiguous() for v in vectors)
    function = _BatchNormActivation.apply if fit and _has_kernels(x, *vectors) else reference.batch_norm_activation
    return function(x, *vectors, momentum, eps, activation)


def max_pool(x: Tensor, window: tuple[int, ...]) -> Tensor:
    """The largest value in each window of x (B, C, *size). What does not fill a window is left out."""
    if window == (2, 2) and x.ndim == 4 and _has_kernels(x) and min(x.shape[2:]) >= 2:
        return _MaxPool.apply(x)
    return reference.max_pool(x, window)


def _has_kernels(x: Tensor, *others: Tensor) -> bool:
    if torch.compiler.is_compiling() or why_no_cpu_kernels(x) or is_transformed(x, *others):
        return False
    is_plain = all(type(one) in PLAIN_TYPES for one in (x, *others)) and x.dtype in (torch.float32, torch.bfloat16)
    return is_plain and x.numel() >= _FEWEST_VALUES and x.shape[1] <= _MOST_CHANNELS and _has_channels_last(x)


def _has_channels_last(x: Tensor) -> bool:
    return x.movedim(1, -1).is_contiguous()


def _laid_out(grad: Tensor) -> Tensor:
    return grad if _has_channels_last(grad) else grad.movedim(1, -1).contiguous().movedim(-1, 1)


def _kernels() -> Any:
    return import_module(f"{__package__}.kernels")


def _by_reference(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor | None]:
    create_graph, wanted = torch.is_grad_enabled(), [x for x in inputs if x.requires_grad]
    with torch.enable_grad():
        grads = iter(torch.autograd.grad(function(*inputs), wanted, grad, create_graph=create_graph))
    return [next(grads) if x.requires_grad else None for x in inputs]


class _BatchNormActivation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *options: Any
    ) -> Any:
        kind, positions = (x.dtype, x.shape[1]), x.numel() // x.shape[1]
        y, sums, saved = torch.empty_like(x), mean.new_empty(_PARTS, 2, len(mean)), mean.new_empty(2, len(mean))
        _kernels().sum_moments(*kind)(_PARTS, positions, x, sums)
        _kernels().normalise(*kind, _PARTS, *options)(
            _PARTS, positions, x, y, sums, weight, bias, saved, mean, variance
        )
        ctx.save_for_backward(x, weight, bias, saved)
        ctx.options = options
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, bias, saved = ctx.saved_tensors
        if not is_plain_backward(grad):
            plain = reference.batch_norm_activation
            grads = _by_reference(lambda *a: plain(a[0], a[1], a[2], None, None, *ctx.options), (x, weight, bias), grad)
            return *grads, *[None] * 5
        kind, positions = (x.dtype, x.shape[1]), x.numel() // x.shape[1]
        grad, activation = _laid_out(grad), ctx.options[-1]
        result, sums = torch.empty_like(x), saved.new_empty(_PARTS, *saved.shape)
        _kernels().sum_gradients(*kind, activation)(_PARTS, positions, x, result, sums, weight, bias, saved, grad)
        _kernels().input_gradient(*kind, _PARTS)(_PARTS, positions, x, result, sums, weight, bias, saved)
        return result, sums[:, 1].sum(0), sums[:, 0].sum(0), *[None] * 5


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Any:
        batch, channels, height, width = x.shape
        y = x.new_empty(batch, height // 2, width // 2, channels).movedim(-1, 1)
        _kernels().pool(x.dtype, channels)(_PARTS, batch, height, width, x, y)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        if not is_plain_backward(grad):
            return _by_reference(lambda x: reference.max_pool(x, (2, 2)), [x], grad)[0]
        batch, channels, height, width = x.shape
        result = recycled((batch, height, width, channels), x.dtype).movedim(-1, 1)
        _kernels().unpool(x.dtype, channels)(_PARTS, batch, height, width, x, _laid_out(grad), result)
        return result
