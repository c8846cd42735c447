"""Dynamic routing in attention's direction."""

import torch

from capsnet.ops import Votes, squash
from capsnet.routing.geometry import presence
from capsnet.routing.rule import CHILD, Routed, Routing


class TopDownRouting(Routing):
    """Parents choose children, as in a transformer: dynamic routing with the softmax over the children."""

    def __init__(self, *, iterations: int = 3) -> None:
        super().__init__(iterations=iterations)

    def vote_length(self, children: int, parents: int) -> float:
        return 2.0  # a parent is a mean of votes, so only a vote longer than 1 can make it long

    def route(self, votes: Votes) -> Routed:
        present = presence(votes)
        logits = (1 - present) * torch.finfo(present.dtype).min
        couplings = []
        for remaining in reversed(range(self.iterations)):
            couplings.append(logits.softmax(CHILD))
            parents = squash(votes.weighted_sum(couplings[-1]))
            if remaining:
                logits = logits + votes.agreement(parents)
        return Routed(parents, couplings)
