"""The CRF in plain torch, which the kernels are tested against."""

from torch import Tensor

STEPS = 3


def mean_field(votes: Tensor, compatibility: Tensor) -> Tensor:
    """Refine votes (I, J, ...), for each number of each child. compatibility[j, k] is what class k takes from j."""
    unary = refined = votes.flatten(2)
    for _ in range(STEPS):
        refined = unary - compatibility @ refined.softmax(1)
    return refined.view_as(votes)


def refined_sum(votes: Tensor, couplings: Tensor, compatibility: Tensor) -> Tensor:
    """Votes (I, J, E, B) and couplings (I, J, B) to (J, E, B)."""
    return (mean_field(votes, compatibility) * couplings.unsqueeze(2)).sum(0)
