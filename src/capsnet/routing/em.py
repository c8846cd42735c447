"""EM routing (Hinton, Sabour and Frosst 2018), with Gritzman's (2019) repairs."""

import torch
from torch.nn.functional import logsigmoid

from capsnet.ops import Votes
from capsnet.routing.rule import CHILD, LayerShape, Routed, Routing
from capsnet.routing.vectors import child_mask, direction, direction_and_length

_TINY = 1e-8
_VARIANCE_FLOOR = 1e-4
_USUAL_MASS = 100  # a parent's fair share of the children counts as this many, in a layer of any size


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
