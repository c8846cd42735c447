"""Chooses between votes that are worked out in every sweep, and stored ones.

Sweeps work out each vote five times, for 16 samples at once. That loses to one matrix product and a store if children
are wide, or if most lanes would be empty. In just those cases the votes are small beside u and the weight.
"""

from functools import partial
from typing import Any

from torch import Tensor

from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.buffers import recycled
from capsnet.ops.routing.cpu import swept
from capsnet.ops.routing.reference import votes_are_small
from capsnet.ops.sweep.cpu.layout import padded

_WIDE = 32  # numbers in a child, counting what empty lanes waste
_SMALL = 2**16  # multiply-adds of a sample's votes that take less time than a call to bmm
_MOST_STORED = 8  # times the size of u and the weight together


def allocate(
    u: Tensor, weight: Tensor, prior: object, bias: object, passes: int, *_: bool, new: Any = None
) -> tuple[Tensor, ...]:
    """The parents, and what the backward pass needs: the state, and the votes or else the children, samples last."""
    (batch, children, in_dim), size = u.shape, weight.shape[1] * weight.shape[2]
    result = u.new_empty((batch, *weight.shape[1:3]))
    if not _stores_votes(u, weight):
        return (
            result,
            u.new_empty((passes, 2, *weight.shape[1:3], batch)),
            (new or u.new_empty)((children, in_dim, padded(batch))),
        )
    is_folded = batch < LANES
    blocks = batch if is_folded else (batch + LANES - 1) // LANES
    rows = (children + LANES - 1) // LANES * LANES if is_folded else children
    return result, u.new_empty((blocks, passes, 2, size, LANES)), u.new_empty((rows, batch, size))


def forward(u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, *options: Any) -> tuple[Tensor, ...]:
    result, state, kept = allocate(u, weight, prior, bias, *options, new=partial(recycled, dtype=u.dtype))
    if len(u):
        _path(u, weight).forward(result, u, weight, prior, bias, state, kept, *options[:2])
    return result, state, kept


def backward(
    grad: Tensor, u: Tensor, weight: Tensor, prior: Tensor | None, state: Tensor, kept: Tensor, leaky: bool,
    detach: bool, wanted: list[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of u, the weight, the prior and the bias. One that is not wanted is empty."""
    if not len(u):
        shapes = u.shape, weight.shape, (u.shape[1], weight.shape[1]), weight.shape[1:3]
        return tuple(u.new_zeros(shape if wants else 0) for shape, wants in zip(shapes, wanted, strict=True))
    grads = _path(u, weight).backward(grad, u, weight, prior, state, kept, leaky, detach, wanted)
    return tuple(x.contiguous() if wants else u.new_empty(0) for x, wants in zip(grads, wanted, strict=True))


def _stores_votes(u: Tensor, weight: Tensor) -> bool:
    batch, children, in_dim = u.shape
    is_large = batch > 0 and children * weight.shape[1] * weight.shape[2] * in_dim > _SMALL
    return is_large and in_dim * padded(batch) >= _WIDE * batch and votes_are_small(u, weight, _MOST_STORED)


def _path(u: Tensor, weight: Tensor) -> Any:
    if not _stores_votes(u, weight):
        return swept
    from capsnet.ops.routing.cpu import stored

    return stored
