"""Inverted dot-product attention routing (Tsai et al. 2020)."""

import math

import torch

from capsnet.ops import Votes
from capsnet.routing.rule import PARENT, LayerShape, Routed, Routing
from capsnet.routing.vectors import direction


class InvertedRouting(Routing):
    """Agreement with layer-normalised parents (Tsai et al. 2020). A learned read-out gives the activation."""

    fuses_passes = True

    def __init__(self, *, iterations: int = 2) -> None:
        super().__init__(iterations=iterations)

    def build(self, shape: LayerShape) -> None:
        self.norm = torch.nn.LayerNorm(shape.out_dim)
        self.read_out = torch.nn.Linear(shape.out_dim, 1)

    def vote_length(self, children: int, parents: int) -> float:
        return 1.0  # the norm takes the sum's scale away

    def route(self, votes: Votes) -> Routed:
        logits = votes.children.new_zeros(votes.shape[2])
        couplings = []
        for remaining in reversed(range(self.iterations)):
            couplings.append(logits.softmax(PARENT))
            poses = self.norm(votes.weighted_sum(couplings[-1]))
            if remaining:
                logits = votes.agreement(poses / math.sqrt(votes.shape[3]))  # replaced, not accumulated
        return Routed(self.read_out(poses).sigmoid() * direction(poses), couplings, poses)
