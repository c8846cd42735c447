"""Routing by distance (Peer, Stabinger and Rodríguez-Sánchez 2018)."""

import math

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.ops import Votes, squash
from capsnet.routing.chunks import in_chunks
from capsnet.routing.geometry import length, presence
from capsnet.routing.rule import CHILD, PARENT, LayerShape, Routed, Routing

_ROUNDING = 1e-5  # in the first pass every coupling is 1/J, give or take a bit


class DistanceRouting(Routing):
    """A child goes to the parent that its vote lies nearest (Peer et al. 2018). Meant for deep stacks."""

    def __init__(self, *, iterations: int = 3, bias: bool = False) -> None:
        super().__init__(iterations=iterations)
        self.has_bias = bias

    def build(self, shape: LayerShape) -> None:
        if shape.out_capsules < 2:
            raise CapsnetError("Routing by distance compares parents, so it needs two or more. Use dynamic routing.")
        self.bias = torch.nn.Parameter(torch.zeros(shape.out_capsules, shape.out_dim)) if self.has_bias else None

    def vote_length(self, children: int, parents: int) -> float:
        # Later passes average I/J votes with couplings near 1.
        return 0.5 * math.sqrt(max(1, children / parents))

    def route(self, votes: Votes) -> Routed:
        present = presence(votes)
        couplings = [present.expand(votes.shape[:3]) / votes.shape[2]]
        for remaining in reversed(range(self.iterations)):
            chosen = present * (couplings[-1] * votes.shape[2] >= 1 - _ROUNDING)
            parents = self.squashed(votes.weighted_sum(couplings[-1] * chosen / chosen.sum(CHILD, True).clamp(min=1)))
            if remaining:
                couplings.append(couple_by_distance(torch.cat(in_chunks(votes, _distances, parents), 1), present))
        return Routed(parents, couplings)

    def squashed(self, sums: Tensor) -> Tensor:
        return squash(sums if self.bias is None else sums + self.bias)


def couple_by_distance(distances: Tensor, present: Tensor) -> Tensor:
    """A parent at half the mean distance gets 0.9 of a child whose other parents lie at the mean.

    The authors' code takes the mean over the batch. Here it is within a sample, which then does not depend on others.
    """
    parents = distances.shape[PARENT]
    total = (distances * present).sum((CHILD, PARENT), keepdim=True)
    mean = total / (parents * present.sum(CHILD, keepdim=True)).clamp(min=1)
    return (-2 * math.log(9 * (parents - 1)) * distances / mean.clamp(min=1e-6)).softmax(PARENT)


def _distances(chunk: Tensor, children: slice, parents: Tensor) -> Tensor:
    return length(chunk - parents.unsqueeze(1))
