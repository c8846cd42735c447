"""Rules that cluster the votes around their parents.

EM routing is that of Hinton, Sabour and Frosst (2018), with Gritzman's (2019) repairs. Routing by distance and by
scaled distance is that of Peer, Stabinger and Rodríguez-Sánchez (2018).
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from capsnet.errors import CapsnetError
from capsnet.ops import Votes, squash
from capsnet.ops.routing.fused import reused
from capsnet.ops.squash import length_of, widened
from capsnet.routing.rule import CHILD, PARENT, LayerShape, Routed, Routing, child_mask, direction, direction_and_length

_TINY = 1e-8
_VARIANCE_FLOOR = 1e-4
_USUAL_MASS = 100  # a parent's fair share of the children counts as this many, in a layer of any size
_NEAR, _FAR = 3, 9  # in vote lengths. A child that is passed on keeps its length through the squash
_TINY_SQUARE = 1e-12
_ROUNDING = 1e-5  # in the first iteration every coupling is 1/J, give or take a bit


class EMRouting(Routing):
    """Parents are Gaussians fitted to the votes (Hinton et al. 2018). A tight cluster makes a parent long."""

    fuses_passes = True

    def __init__(self, *, iterations: int = 3) -> None:
        super().__init__(iterations=iterations)

    def build(self, shape: LayerShape) -> None:
        self.beta_u = torch.nn.Parameter(torch.zeros(shape.out_capsules, 1))
        self.beta_a = torch.nn.Parameter(torch.zeros(shape.out_capsules))

    def vote_length(self, children: int, parents: int) -> float:
        return 4.0  # a variance near 1, where a parent is half on

    def route(self, votes: Votes) -> Routed:
        present, dtype = child_mask(votes), votes.weight.dtype
        poses, lengths = direction_and_length(votes.children)
        votes, activations = votes.of(poses), lengths * present
        couplings = [votes.share_out(present.new_zeros(1, 1, 1)) / votes.shape[2] * present]
        mass_scale = _USUAL_MASS / couplings[0].sum(CHILD).clamp(min=_TINY)
        for done in range(1, self.iterations + 1):
            mass, mean, variance = votes.moments(couplings[-1] * activations, _TINY)
            variance = variance + _VARIANCE_FLOOR
            log_deviations = variance.log().sum(-1) / 2
            cost = (votes.shape[3] * self.beta_u.squeeze(-1) + log_deviations) * mass * mass_scale
            logits = 0.01 * (1 - 0.95**done) * (self.beta_a - cost)
            if done < self.iterations:
                distances = votes.squared_distances(mean, variance.reciprocal())
                peaks = logsigmoid(logits) - log_deviations  # up to a constant, which sharing out cancels
                couplings.append(votes.share_out(peaks.unsqueeze(CHILD) - 0.5 * distances))
        return Routed((logits.sigmoid().unsqueeze(-1) * direction(mean)).to(dtype), couplings, mean.to(dtype))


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
        # Later iterations average I/J votes with couplings near 1.
        return math.sqrt(max(1, children / parents))

    def shape_start(self, weight: Tensor) -> None:
        """Start as a tree, in which each child's votes lie far from all parents but one.

        With random matrices, every small change sends a child elsewhere, and a stack of such layers passes on noise.
        """
        if weight.is_meta:
            return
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
        squares = reused(votes.squared_distances(present.new_zeros(())))
        caps = ((squares + _TINY_SQUARE).rsqrt() * length_of(votes.children)).clamp(max=1)
        squares = squares * caps.square()
        # Without a mask, one number spares the sweeps a tensor to read.
        couplings = [(present.new_ones(1, 1, 1) if votes.mask is None else present) / votes.shape[2]]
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
    apart = reused((squares + _TINY_SQUARE).sqrt())
    total = (apart * present).sum((CHILD, PARENT), keepdim=True)
    mean = total / (parents * present.sum(CHILD, keepdim=True)).clamp(min=1)
    return (apart * (-2 * math.log(9 * (parents - 1)) / mean.clamp(min=1e-6))).softmax(PARENT)


def _orthogonalised(weight: Tensor) -> Tensor:
    """The nearest matrices of the same overall size that stretch every direction alike."""
    left, _, right = torch.linalg.svd(widened(weight), full_matrices=False)
    return left @ right * weight.square().mean().sqrt() * math.sqrt(max(weight.shape[2:]))
