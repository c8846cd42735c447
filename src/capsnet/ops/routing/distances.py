"""Sums of the squared distances between votes and their parents' centres, in torch operations that store no votes.

With distance[b,i,j,e] = vote[b,i,j,e] − centres[b,j,e], the two sums are

    by parent:  Σ_i scales[b,i,j] · distance²,  a spread, as (B, J, E)
    by child:   Σ_e scales[b,j,e] · distance²,  a squared distance, as (B, I, J)
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from capsnet.ops.checks import without_autocast
from capsnet.ops.operators import is_transformed
from capsnet.ops.routing.contraction import chunk_size
from capsnet.ops.sweep.formula import dense_votes


class DistanceSum(NamedTuple):
    """Which sum is wanted."""

    by_child: bool

    def reference(self, u: Tensor, weight: Tensor, centres: Tensor, scales: Tensor) -> Tensor:
        with without_autocast(u.device):
            terms = (dense_votes(u, weight) - centres.unsqueeze(1)).square()
        return (terms * scales.unsqueeze(1)).sum(-1) if self.by_child else (terms * scales.unsqueeze(-1)).sum(1)

    def in_chunks(self, u: Tensor, weight: Tensor, centres: Tensor, scales: Tensor) -> Tensor:
        """On any device: a few children's votes at a time, formed again in the backward pass."""
        together = 1 if len(weight) == u.shape[1] else len(weight)  # children that share matrices stay together
        step = together * max(1, chunk_size(weight) // max(1, together * centres.numel()))
        if step >= u.shape[1] or is_transformed(u, weight, centres, scales):  # torch.func cannot checkpoint
            return self.reference(u, weight, centres, scales)
        children = u.split(step, 1)
        matrices = weight.split(step) if len(weight) == u.shape[1] else [weight] * len(children)
        shares = [scales] * len(children) if self.by_child else scales.split(step, 1)
        pieces = [
            checkpoint(self.reference, some, theirs, centres, scale, use_reentrant=False)
            for some, theirs, scale in zip(children, matrices, shares, strict=True)
        ]
        return torch.cat(pieces, 1) if self.by_child else torch.stack(pieces).sum(0)
