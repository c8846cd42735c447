"""What the kernels must compute."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": Tensor.relu_,
    "silu": functional.silu,
    "none": lambda x: x,
}
_MAX_POOLS = {1: functional.max_pool1d, 2: functional.max_pool2d, 3: functional.max_pool3d}


def batch_norm_activation(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None, variance: Tensor | None,
    momentum: float, eps: float, activation: str,
) -> Tensor:  # fmt: skip
    normalised = functional.batch_norm(x, mean, variance, weight, bias, True, momentum, eps)
    return _ACTIVATIONS[activation](normalised)


def max_pool(x: Tensor, window: tuple[int, ...]) -> Tensor:
    return _MAX_POOLS[len(window)](x, window)
