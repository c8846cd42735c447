"""What passes between `dynamic_routing` and its back ends."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    """The checked arguments of one call.

    Absent children are already zero, so they vote for nothing. Child i uses matrix i % T, and T = I unless matrices
    are shared. The tensors may have any strides and, under autocast, different dtypes.
    """

    u: Tensor  # (B, I, D)
    weight: Tensor  # (T, J, E, D)
    prior: Tensor | None  # (I, J)
    bias: Tensor | None  # (J, E)
    iterations: int
    leaky: bool
    detach_agreement: bool

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the result."""
        return torch.promote_types(self.u.dtype, self.weight.dtype)

    def widened(self) -> "Call":
        """The same call with every tensor in one dtype, float32 at least."""
        dtype = torch.promote_types(self.dtype, torch.float32)
        prior = None if self.prior is None else self.prior.to(dtype)
        bias = None if self.bias is None else self.bias.to(dtype)
        u, weight = self.u.to(dtype), self.weight.to(dtype)
        return Call(u, weight, prior, bias, self.iterations, self.leaky, self.detach_agreement)


class Backend(NamedTuple):
    """One way to compute routing."""

    route: Callable[[Call], Tensor]
    refusal: Callable[[Call], str | None] = lambda call: None  # why it cannot serve: "it needs ..."
    preferred: Callable[[Call], bool] = lambda call: True  # whether `auto` should take it, given that it can serve
