"""Self-attention routing (Mazzia, Salvetti and Chiaberge 2021)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from capsnet.ops import Votes
from capsnet.ops.squash import polar
from capsnet.routing.rule import PARENT, LayerShape, Routed, Routing


def exponential_squash(s: Tensor) -> Tensor:
    """Shrink each capsule to the length 1 − exp(−|s|), which, unlike the 2017 squash, is not flat at zero."""
    direction, length = polar(s)
    return (-torch.expm1(-length) * direction).to(s.dtype)


class AttentionRouting(Routing):
    """One pass, in which a vote counts by its agreement with all the others (Mazzia et al. 2021)."""

    fuses_passes = True

    def __init__(self, *, squash: Callable[[Tensor], Tensor] = exponential_squash) -> None:
        super().__init__()
        self.squash = squash

    def build(self, shape: LayerShape) -> None:
        self.offsets = torch.nn.Parameter(torch.zeros(shape.fixed_children("an offset"), shape.out_capsules))

    def vote_length(self, children: int, parents: int) -> float:
        return min(1.0, super().vote_length(children, parents))  # a long vote would win by agreeing with itself

    def route(self, votes: Votes) -> Routed:
        # A row of the children × children attention matrix is needed only as its sum.
        everyone = votes.weighted_sum(self.offsets.new_ones(()))
        couplings = votes.agreement(everyone / math.sqrt(votes.shape[3])).softmax(PARENT) + self.offsets
        return Routed(self.squash(votes.weighted_sum(couplings)), [couplings])
