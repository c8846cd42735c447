"""The operator's two forms: votes worked out in the kernels, or stored. This imports numba, so import it late.

The kernels work out each vote five times, for LANES samples at once. That loses to one matrix product and a store if
children are wide, or if most lanes would be empty. In just those cases the votes are small beside u and the weight.
Stored votes are (I, B, J·E), with children ordered by type and then by position.
"""

import torch
from torch import Tensor

from capsnet.ops.cpu.routing import launch
from capsnet.ops.cpu.simd import LANES
from capsnet.ops.reference import votes_are_small

_WIDE = 24  # numbers in a child, counting what empty lanes waste
_FEW = 3  # samples
_SMALL = 2**16  # multiply-adds of a sample's votes that take less time than a call to bmm
_MOST_STORED = 8  # times the size of u and the weight together


def saved_shapes(u: Tensor, weight: Tensor, passes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of what the backward pass needs: `Layer.state`, and the votes, which have no rows unless stored."""
    batch, children, in_dim = u.shape
    size = weight.shape[1] * weight.shape[2]
    blocks, rows = (batch + LANES - 1) // LANES, 0
    is_large = children * size * in_dim > _SMALL
    is_wasteful = batch <= _FEW or in_dim * blocks * LANES >= _WIDE * batch
    if batch > 0 and is_large and is_wasteful and votes_are_small(u, weight, _MOST_STORED):
        blocks, rows = (batch, (children + LANES - 1) // LANES * LANES) if batch < LANES else (blocks, children)
    return (blocks, passes, 2, size, LANES), (rows, batch, size)


def forward(
    u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, passes: int, leaky: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The parents, and the two tensors of `saved_shapes`."""
    state, votes = map(u.new_empty, saved_shapes(u, weight, passes))
    if votes.numel() > 0:
        children, types = u.shape[1], weight.shape[0]
        if votes.shape[0] > children:
            votes[children:] = 0
        # Here and below, `out` keeps autocast away.
        torch.bmm(_by_type(u, types), weight.flatten(1, 2).mT, out=votes[:children].view(types, -1, votes.shape[2]))
    return launch.forward(_operands(u, weight, prior, state, votes, leaky), bias), state, votes


def backward(
    grad: Tensor,
    u: Tensor,
    weight: Tensor,
    prior: Tensor | None,
    state: Tensor,
    votes: Tensor,
    leaky: bool,
    detach: bool,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    """The gradients of u, the weight, the prior and the bias. One that is not wanted is empty."""
    if not state.is_contiguous() or state.data_ptr() % 64:  # a hook on saved tensors may have moved it
        state = state.clone(memory_format=torch.contiguous_format)
    operands = _operands(u, weight, prior, state, votes.contiguous(), leaky)
    if not operands.voted:
        return tuple(launch.backward(operands, grad, detach, wanted))

    grad_votes, _, grad_prior, grad_bias = launch.backward(operands, grad, detach, [True, False, *wanted[2:]])
    (batch, children, in_dim), types = u.shape, weight.shape[0]
    grad_votes = grad_votes.transpose(0, 1)[:children].view(types, -1, votes.shape[2])
    grad_u, grad_weight = u.new_empty(0), u.new_empty(weight.shape if wanted[1] else 0)
    if wanted[0]:
        grad_u = torch.bmm(grad_votes, weight.flatten(1, 2), out=u.new_empty((*grad_votes.shape[:2], in_dim)))
        grad_u = grad_u.view(types, -1, batch, in_dim).permute(2, 1, 0, 3).contiguous().view(u.shape)
    if wanted[1]:
        torch.bmm(grad_votes.mT, _by_type(u, types), out=grad_weight.flatten(1, 2))
    if wanted[2]:
        grad_prior = grad_prior.mT.flatten(0, 1)[:children] if operands.folded else grad_prior
        grad_prior = _by_type(grad_prior[None], children // types).reshape(children, -1).contiguous()
    return grad_u, grad_weight, grad_prior, grad_bias


def _operands(
    u: Tensor, weight: Tensor, prior: Tensor | None, state: Tensor, votes: Tensor, leaky: bool
) -> launch.Operands:
    if votes.numel() == 0:
        prior = None if prior is None else prior.contiguous()
        return launch.Operands(u.contiguous(), weight.contiguous(), prior, state, leaky)
    folded = u.shape[0] < LANES
    if prior is not None:
        prior = _by_type(prior[None], weight.shape[0]).reshape(prior.shape).contiguous()
        if folded:
            padded = torch.nn.functional.pad(prior, (0, 0, 0, len(votes) - len(prior)))
            prior = padded.unflatten(0, (-1, LANES)).mT.clone(memory_format=torch.contiguous_format)
    return launch.Operands(votes.transpose(0, 1), weight, prior, state, leaky, voted=True, folded=folded)


def _by_type(x: Tensor, types: int) -> Tensor:
    """(B, positions · T, n) as (T, positions · B, n)."""
    if x.shape[1] == types:
        return x.transpose(0, 1)
    return x.unflatten(1, (-1, types)).permute(2, 1, 0, 3).flatten(1, 2)
