"""Chooses between votes that are worked out in every sweep, and stored ones.

Sweeps work out each vote five times, for 16 samples at once. That loses to one matrix product and a store if children
are wide, or if most lanes would be empty. In just those cases the votes are small beside u and the weight.
"""

from typing import Any

from torch import Tensor

from capsnet.ops.jit.assembly import LANES
from capsnet.ops.routing.cpu import swept
from capsnet.ops.routing.reference import votes_are_small
from capsnet.ops.sweep.cpu.layout import padded

_WIDE = 32  # numbers in a child, counting what empty lanes waste
_SMALL = 2**16  # multiply-adds of a sample's votes that take less time than a call to bmm
_MOST_STORED = 8  # times the size of u and the weight together


def allocate(u: Tensor, weight: Tensor, prior: object, bias: object, passes: int, *_: bool) -> tuple[Tensor, ...]:
    """The parents, and what the backward pass needs: the state, and the votes, which have no rows unless stored."""
    batch, children, in_dim = u.shape
    size = weight.shape[1] * weight.shape[2]
    state, rows = (passes, 2, *weight.shape[1:3], batch), 0
    is_wasteful = batch > 0 and children * size * in_dim > _SMALL and in_dim * padded(batch) >= _WIDE * batch
    if is_wasteful and votes_are_small(u, weight, _MOST_STORED):
        is_folded = batch < LANES
        state = (batch if is_folded else (batch + LANES - 1) // LANES, passes, 2, size, LANES)
        rows = (children + LANES - 1) // LANES * LANES if is_folded else children
    return tuple(map(u.new_empty, [(batch, *weight.shape[1:3]), state, (rows, batch, size)]))


def forward(u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, *options: Any) -> tuple[Tensor, ...]:
    result, state, votes = allocate(u, weight, prior, bias, *options)
    if len(u):
        _path(votes).forward(result, u, weight, prior, bias, state, votes, *options[:2])
    return result, state, votes


def backward(
    grad: Tensor, u: Tensor, weight: Tensor, prior: Tensor | None, state: Tensor, votes: Tensor, leaky: bool,
    detach: bool, wanted: list[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of u, the weight, the prior and the bias. One that is not wanted is empty."""
    if not len(u):
        shapes = u.shape, weight.shape, (u.shape[1], weight.shape[1]), weight.shape[1:3]
        return tuple(u.new_zeros(shape if wants else 0) for shape, wants in zip(shapes, wanted, strict=True))
    grads = _path(votes).backward(grad, u, weight, prior, state, votes, leaky, detach, wanted)
    return tuple(x.contiguous() if wants else u.new_empty(0) for x, wants in zip(grads, wanted, strict=True))


def _path(votes: Tensor) -> Any:
    if not len(votes):
        return swept
    from capsnet.ops.routing.cpu import stored

    return stored
