"""Scaled-distance agreement (Peer, Stabinger and Rodríguez-Sánchez 2018)."""

import torch
from torch import Tensor

from capsnet.ops import Votes
from capsnet.routing.chunks import in_chunks
from capsnet.routing.distance import DistanceRouting, couple_by_distance
from capsnet.routing.geometry import length, presence
from capsnet.routing.rule import Routed


class ScaledDistanceRouting(DistanceRouting):
    """Routing by distance, with no vote longer than its child (Peer et al. 2018). Meant for deep stacks."""

    def vote_length(self, children: int, parents: int) -> float:
        return 0.5  # under the cap, where a longer vote still counts for more

    def route(self, votes: Votes) -> Routed:
        present = presence(votes)
        vote_lengths = torch.cat(in_chunks(votes, lambda chunk, children: length(chunk)), 1)
        caps = (length(votes.children).unsqueeze(-1) / vote_lengths).clamp(max=1)
        couplings = [present.expand(votes.shape[:3]) / votes.shape[2]]
        for remaining in reversed(range(self.iterations)):
            parents = self.squashed(votes.weighted_sum(couplings[-1] * caps))
            if remaining:
                distances = torch.cat(in_chunks(votes, _capped_distances, caps, parents), 1)
                couplings.append(couple_by_distance(distances, present))
        return Routed(parents, couplings)


def _capped_distances(chunk: Tensor, children: slice, caps: Tensor, parents: Tensor) -> Tensor:
    return length(chunk * caps[:, children, :, None] - parents.unsqueeze(1))
