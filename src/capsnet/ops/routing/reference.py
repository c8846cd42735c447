"""Routing by agreement as Sabour, Frosst and Hinton (2017) write it. Every other back end is tested against this."""

from typing import NamedTuple

import torch
from torch import Tensor

from capsnet.ops.squash import squash
from capsnet.ops.sweep.formula import dense_votes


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

    def promoted(self) -> "Call":
        """The same call with every tensor in one dtype, float32 at least."""
        dtype = torch.promote_types(self.dtype, torch.float32)
        prior = None if self.prior is None else self.prior.to(dtype)
        bias = None if self.bias is None else self.bias.to(dtype)
        u, weight = self.u.to(dtype), self.weight.to(dtype)
        return Call(u, weight, prior, bias, self.iterations, self.leaky, self.detach_agreement)


def votes_are_small(u: Tensor, weight: Tensor, times: int = 2) -> bool:
    """Whether the votes take at most `times` the room of the children and the weight together."""
    return u.shape[0] * u.shape[1] * weight.shape[1] * weight.shape[2] <= times * (u.numel() + weight.numel())


def couple(logits: Tensor, leaky: bool) -> Tensor:
    """Share each child out between the parents (the last axis) and, if leaky, a parent that is not there."""
    if leaky:
        return torch.nn.functional.pad(logits, (0, 1)).softmax(-1)[..., :-1]
    return logits.softmax(-1)


def route(call: Call) -> Tensor:
    u, weight, prior, bias, iterations, leaky, detach_agreement = call.promoted()
    votes = dense_votes(u, weight)
    logits = torch.zeros_like(votes[..., 0]) if prior is None else prior
    for remaining in reversed(range(iterations)):
        sums = (couple(logits, leaky).unsqueeze(-1) * votes).sum(1)
        parents = squash(sums if bias is None else sums + bias)
        if remaining:
            agreement = (votes * parents.unsqueeze(1)).sum(-1)
            logits = logits + (agreement.detach() if detach_agreement else agreement)
    return parents.to(call.dtype)
