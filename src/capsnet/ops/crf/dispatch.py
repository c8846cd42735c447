"""The choice between the CRF's kernels and its reference."""

import torch
from torch import Tensor

from capsnet.ops.checks import without_autocast
from capsnet.ops.crf import reference
from capsnet.ops.operators import PLAIN_TYPES, is_transformed, why_no_cpu_kernels
from capsnet.ops.squash import widened

_FEWEST_VOTES = 2**17  # below it, the kernels would not repay their compilation
_MOST_CLASSES = 24  # with more, the work is a matrix product, which torch does well


def refined_sum(u: Tensor, weight: Tensor, couplings: Tensor, compatibility: Tensor, backend: str = "auto") -> Tensor:
    """The weighted sum (B, J, E) of the votes after mean-field inference, for couplings (B, I, J)."""
    operands = u, weight, couplings, compatibility = tuple(map(widened, (u, weight, couplings, compatibility)))
    (batch, children, _), (types, parents, width, _) = u.shape, weight.shape
    function, u, couplings = reference.refined_sum, u.permute(1, 2, 0), couplings.permute(1, 2, 0)
    if backend == "auto" and _can_fuse(*operands) and batch * children * parents * width >= _FEWEST_VOTES:
        from capsnet.ops.crf.kernels import LANES, RefinedSum

        function = RefinedSum.apply
        u, couplings = (torch.nn.functional.pad(x, (0, -batch % LANES)) for x in (u, couplings))
    with without_autocast(u.device):
        votes = weight.flatten(1, 2) @ u.contiguous().unflatten(0, (-1, types))
        sums = function(votes.flatten(0, 1).unflatten(1, (parents, width)), couplings, compatibility)
    return sums[..., :batch].permute(2, 0, 1).contiguous()


def _can_fuse(u: Tensor, weight: Tensor, *others: Tensor) -> bool:
    if torch.compiler.is_compiling() or why_no_cpu_kernels(u) or is_transformed(u, weight, *others):
        return False
    return weight.shape[1] <= _MOST_CLASSES and all(
        type(x) in PLAIN_TYPES and x.dtype == u.dtype for x in (u, weight, *others)
    )
