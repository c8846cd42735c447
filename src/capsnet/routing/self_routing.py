"""Self-routing (Hahn et al. 2019)."""

import torch

from capsnet.ops import Votes
from capsnet.routing.rule import CHILD, PARENT, LayerShape, Routed, Routing
from capsnet.routing.vectors import child_mask, direction, direction_and_length

_TINY = 1e-8


class SelfRouting(Routing):
    """Each child picks its parents by itself, with no passes (Hahn et al. 2019). The parents' lengths add up to 1."""

    def __init__(self) -> None:
        super().__init__()

    def build(self, shape: LayerShape) -> None:
        self.chooser = torch.nn.Parameter(torch.zeros(shape.matrices, shape.out_capsules, shape.in_dim))
        self.offsets = torch.nn.Parameter(torch.zeros(shape.matrices, shape.out_capsules))

    def vote_length(self, children: int, parents: int) -> float:
        return 1.0  # a pose is a mean of votes

    def route(self, votes: Votes) -> Routed:
        directions, lengths = direction_and_length(votes.children)
        by_position = directions.unflatten(1, (-1, len(self.chooser)))
        logits = torch.einsum("bptd,tjd->bptj", by_position, self.chooser) + self.offsets
        couplings = logits.flatten(1, 2).softmax(PARENT)
        activations = lengths * child_mask(votes)
        mass = (couplings * activations).sum(CHILD).unsqueeze(-1)
        # A child is its activation × its pose, so its vote is already weighted by the activation.
        poses = (votes.weighted_sum(couplings) / (mass + _TINY)).to(votes.weight.dtype)
        lengths = mass / (activations.sum(CHILD, keepdim=True) + _TINY)
        return Routed(lengths.to(poses.dtype) * direction(poses), [couplings], poses)
