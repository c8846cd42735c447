"""EM routing (Hinton, Sabour and Frosst 2018), with Gritzman's (2019) repairs."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from capsnet.ops import Votes
from capsnet.routing.chunks import in_chunks
from capsnet.routing.geometry import direction, length, presence
from capsnet.routing.rule import CHILD, PARENT, LayerShape, Routed, Routing

_TINY = 1e-8
_VARIANCE_FLOOR = 1e-4
_USUAL_MASS = 100  # a parent's fair share of the children counts as this many, in a layer of any size


class EMRouting(Routing):
    """Parents are Gaussians fitted to the votes (Hinton et al. 2018). A tight cluster makes a parent long."""

    def __init__(self, *, iterations: int = 3) -> None:
        super().__init__(iterations=iterations)

    def build(self, shape: LayerShape) -> None:
        self.beta_u = torch.nn.Parameter(torch.zeros(shape.out_capsules, 1))
        self.beta_a = torch.nn.Parameter(torch.zeros(shape.out_capsules))

    def vote_length(self, children: int, parents: int) -> float:
        return 4.0  # a variance near 1, where a parent is half on

    def route(self, votes: Votes) -> Routed:
        present, parents = presence(votes), votes.shape[2]
        activations = length(votes.children).unsqueeze(-1) * present
        mass_scale = _USUAL_MASS * parents / present.sum(CHILD).clamp(min=1)
        votes = Votes(direction(votes.children), votes.weight, shared=votes.shared, backend=votes.backend)
        couplings = [present.expand(votes.shape[:3]) / parents]
        for done in range(1, self.iterations + 1):
            assigned = couplings[-1] * activations
            mass = assigned.sum(CHILD)
            shares = assigned / (mass.unsqueeze(CHILD) + _TINY)
            mean = votes.weighted_sum(shares)
            variance = torch.stack(in_chunks(votes, _spread, shares, mean)).sum(0) + _VARIANCE_FLOOR
            cost = (self.beta_u + variance.log() / 2).sum(-1) * mass * mass_scale
            logits = 0.01 * (1 - 0.95**done) * (self.beta_a - cost)
            if done < self.iterations:
                densities = torch.cat(in_chunks(votes, _log_densities, mean, variance), 1)
                couplings.append((logsigmoid(logits).unsqueeze(CHILD) + densities).softmax(PARENT))
        return Routed(logits.sigmoid().unsqueeze(-1) * direction(mean), couplings, mean)


def _spread(chunk: Tensor, children: slice, shares: Tensor, mean: Tensor) -> Tensor:
    return (shares[:, children, :, None] * (chunk - mean.unsqueeze(1)).square()).sum(1)


def _log_densities(chunk: Tensor, children: slice, mean: Tensor, variance: Tensor) -> Tensor:
    """Up to a constant, which the softmax cancels."""
    mean, variance = mean.unsqueeze(1), variance.unsqueeze(1)
    return -((chunk - mean).square() / variance).sum(-1) / 2 - variance.log().sum(-1) / 2
