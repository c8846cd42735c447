"""For rules that need more of the votes than their sums and agreements: a few children's votes at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from capsnet.ops import Votes
from capsnet.ops.checks import is_exporting
from capsnet.ops.contraction import chunk_room
from capsnet.ops.reference import dense_votes


def in_chunks(votes: Votes, function: Callable[..., Tensor], *arguments: Tensor) -> list[Tensor]:
    """`function(chunk, children, *arguments)` for each chunk of votes (B, n, J, E), where `children` is its slice.

    The backward pass forms each chunk again, so only one is in memory at a time.
    """
    if votes.backend == "reference" or is_exporting():
        return [function(votes.dense(), slice(None), *arguments)]
    batch, count, parents, width = votes.shape
    together = votes.weight.shape[0] if votes.shared else 1
    step = together * max(1, chunk_room(votes.weight) // max(1, batch * together * parents * width))
    if step >= count:
        return [function(votes.dense(), slice(None), *arguments)]

    def one(u: Tensor, weight: Tensor, children: slice, *arguments: Tensor) -> Tensor:
        return function(dense_votes(u, weight), children, *arguments)

    dtype = torch.promote_types(votes.children.dtype, votes.weight.dtype)
    groups = votes.children.to(dtype).split(step, dim=1)
    weights = [votes.weight.to(dtype)] * len(groups) if votes.shared else votes.weight.to(dtype).split(step)
    return [
        checkpoint(one, u, weight, slice(n * step, (n + 1) * step), *arguments, use_reentrant=False)
        for n, (u, weight) in enumerate(zip(groups, weights, strict=True))
    ]
