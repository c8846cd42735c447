"""What the rules share: lengths and directions with finite gradients, in half precision too."""

import torch
from torch import Tensor

from capsnet.ops import Votes

TINY = 1e-12


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def length(capsules: Tensor) -> Tensor:
    return (widened(capsules).square().sum(-1) + TINY).sqrt()


def direction(capsules: Tensor) -> Tensor:
    lengths = length(capsules).unsqueeze(-1)
    unit = (capsules / lengths).to(capsules.dtype)
    if capsules.dtype == torch.float16:  # the gradient is 1 / length, which would overflow
        return unit.where(lengths >= torch.finfo(torch.float16).tiny, 0)
    return unit


def child_mask(votes: Votes) -> Tensor:
    """1 for a child that is there and 0 for one that is not, (B, I, 1)."""
    ones = votes.children.new_ones(votes.shape[:2], dtype=torch.promote_types(votes.children.dtype, torch.float32))
    return (ones if votes.mask is None else ones * votes.mask).unsqueeze(-1)
