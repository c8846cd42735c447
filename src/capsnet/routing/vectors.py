"""What the rules share: lengths and directions with finite gradients, in half precision too."""

import torch
from torch import Tensor

from capsnet.ops import Votes
from capsnet.ops.squash import polar
from capsnet.ops.squash import widened as widened

TINY = 1e-12


def length(capsules: Tensor) -> Tensor:
    return polar(capsules)[1].squeeze(-1)


def direction(capsules: Tensor) -> Tensor:
    return direction_and_length(capsules)[0]


def direction_and_length(capsules: Tensor) -> tuple[Tensor, Tensor]:
    """The length keeps its axis, and is float32 or wider."""
    unit, lengths = polar(capsules)
    unit = unit.to(capsules.dtype)
    if capsules.dtype == torch.float16:  # the gradient is 1 / length, which would overflow
        return unit.where(lengths >= torch.finfo(torch.float16).tiny, 0), lengths
    return unit, lengths


def child_mask(votes: Votes) -> Tensor:
    """1 for a child that is there and 0 for one that is not, (B, I, 1)."""
    dtype = torch.promote_types(votes.children.dtype, torch.float32)
    present = votes.children.new_ones((), dtype=dtype) if votes.mask is None else votes.mask.to(dtype)
    return present.expand(votes.shape[:2]).unsqueeze(-1)
