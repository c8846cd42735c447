"""Routing by distance and by scaled distance (Peer, Stabinger and Rodríguez-Sánchez 2018)."""

import math

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.ops import Votes, squash
from capsnet.routing.rule import CHILD, PARENT, LayerShape, Routed, Routing
from capsnet.routing.vectors import TINY, child_mask, length, widened

_NEAR, _FAR = 3, 9  # in vote lengths. A child that is passed on keeps its length through the squash
_ROUNDING = 1e-5  # in the first pass every coupling is 1/J, give or take a bit


class DistanceRouting(Routing):
    """A child goes to the parent that its vote lies nearest (Peer et al. 2018). Meant for deep stacks."""

    fuses_passes = True

    def __init__(self, *, iterations: int = 3, bias: bool = False) -> None:
        super().__init__(iterations=iterations)
        self.has_bias = bias

    def build(self, shape: LayerShape) -> None:
        if shape.out_capsules < 2:
            raise CapsnetError("Routing by distance compares parents, so it needs two or more. Use dynamic routing.")
        self.bias = torch.nn.Parameter(torch.zeros(shape.out_capsules, shape.out_dim)) if self.has_bias else None

    def vote_length(self, children: int, parents: int) -> float:
        # Later passes average I/J votes with couplings near 1.
        return math.sqrt(max(1, children / parents))

    def shape_start(self, weight: Tensor) -> None:
        """Start as a tree, in which each child's votes lie far from all parents but one.

        With random matrices, every small change sends a child elsewhere, and a stack of such layers passes on noise.
        """
        branches = min(weight.shape[:2])
        children, parents = (torch.arange(count, device=weight.device) % branches for count in weight.shape[:2])
        weight.copy_(_orthogonalised(weight) * torch.where(children[:, None] == parents, _NEAR, _FAR)[..., None, None])

    def route(self, votes: Votes) -> Routed:
        present, dtype = child_mask(votes), votes.weight.dtype
        votes = votes.of(votes.children)
        couplings = [present / votes.shape[2]]
        for remaining in reversed(range(self.iterations)):
            chosen = (couplings[-1] >= (1 - _ROUNDING) / votes.shape[2]) * present
            sums, count = votes.sum_and_count(couplings[-1] * chosen, chosen)
            parents = self.squashed(sums / count.clamp(min=1).unsqueeze(-1))
            if remaining:
                couplings.append(_couple_by_distance(votes.squared_distances(parents), present, votes.shape[2]))
        return Routed(parents.to(dtype), couplings)

    def squashed(self, sums: Tensor) -> Tensor:
        return squash(sums if self.bias is None else sums + self.bias)


class ScaledDistanceRouting(DistanceRouting):
    """Routing by distance, with no vote longer than its child (Peer et al. 2018). Meant for deep stacks."""

    fuses_passes = True

    def vote_length(self, children: int, parents: int) -> float:
        return 0.5  # under the cap, where a longer vote still counts for more

    def shape_start(self, weight: Tensor) -> None:
        weight.copy_(_orthogonalised(weight))  # no tree, since the cap keeps every vote near

    def route(self, votes: Votes) -> Routed:
        present, dtype = child_mask(votes), votes.weight.dtype
        votes = votes.of(votes.children)
        squares = votes.squared_distances(present.new_zeros(()))
        caps = ((squares + TINY).rsqrt() * length(votes.children).unsqueeze(-1)).clamp(max=1)
        squares = squares * caps.square()
        couplings = [present / votes.shape[2]]
        for remaining in reversed(range(self.iterations)):
            parents = self.squashed(votes.weighted_sum(caps * couplings[-1]))
            if remaining:
                # The capped votes are never formed, so the square of their distance is expanded.
                apart = squares - 2 * caps * votes.agreement(parents) + parents.square().sum(-1).unsqueeze(CHILD)
                couplings.append(_couple_by_distance(apart.relu(), present, votes.shape[2]))
        return Routed(parents.to(dtype), couplings)


def _couple_by_distance(squares: Tensor, present: Tensor, parents: int) -> Tensor:
    """A parent at half the mean distance gets 0.9 of a child whose other parents lie at the mean.

    The authors' code takes the mean over the batch. Here it is within a sample, which then does not depend on others.
    """
    apart = (squares + TINY).sqrt()
    total = (apart * present).sum((CHILD, PARENT), keepdim=True)
    mean = total / (parents * present.sum(CHILD, keepdim=True)).clamp(min=1)
    return (apart * (-2 * math.log(9 * (parents - 1)) / mean.clamp(min=1e-6))).softmax(PARENT)


def _orthogonalised(weight: Tensor) -> Tensor:
    """The nearest matrices of the same overall size that stretch every direction alike."""
    left, _, right = torch.linalg.svd(widened(weight), full_matrices=False)
    return left @ right * weight.square().mean().sqrt() * math.sqrt(max(weight.shape[2:]))
