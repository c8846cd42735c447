"""Chooses between votes that are worked out in every sweep, and stored ones.

Sweeps work out each vote five times, for 16 samples at once. That loses to one matrix product and a store if children
are wide, or if most lanes would be empty. In just those cases the votes are small beside u and the weight.
"""

from typing import Any

from torch import Tensor

from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.buffers import recycled
from capsnet.ops.routing.cpu import swept
from capsnet.ops.routing.reference import votes_are_small
from capsnet.ops.sweep.cpu.layout import padded
from capsnet.ops.sweep.passes import MOST_KEPT

_WIDE = 32  # numbers in a child, counting what empty lanes waste
_SMALL = 2**16  # multiply-adds of a sample's votes that take less time than a call to bmm
_MOST_STORED = 8  # times the size of u and the weight together


def allocate(u: Tensor, weight: Tensor, prior: object, bias: object, *options: Any) -> tuple[Tensor, ...]:
    return tuple(map(u.new_empty, _shapes(u, weight, options[0], options[-1])))


def forward(
    u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, passes: int, leaky: bool, detach: bool,
    is_training: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    result, *saved = (recycled(shape, u.dtype) for shape in _shapes(u, weight, passes, is_training))
    if len(u):
        _path(u, weight).forward(result, u, weight, prior, bias, saved, passes, leaky)
    return result, *saved


def backward(
    grad: Tensor, u: Tensor, weight: Tensor, prior: Tensor | None, state: Tensor, operand: Tensor, couplings: Tensor,
    leaky: bool, detach: bool, is_training: bool, wanted: list[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of u, the weight, the prior and the bias. One that is not wanted is empty."""
    if not len(u):
        shapes = u.shape, weight.shape, (u.shape[1], weight.shape[1]), weight.shape[1:3]
        return tuple(u.new_zeros(shape if wants else 0) for shape, wants in zip(shapes, wanted, strict=True))
    grads = _path(u, weight).backward(grad, u, weight, prior, [state, operand, couplings], leaky, detach, wanted)
    return tuple(x.contiguous() if wants else u.new_empty(0) for x, wants in zip(grads, wanted, strict=True))


def _shapes(u: Tensor, weight: Tensor, passes: int, is_training: bool) -> list[tuple[int, ...]]:
    """Of the parents, and of what is saved: the state, the votes or else the children, and any couplings."""
    (batch, children, in_dim), (_, parents, out_dim, _) = u.shape, weight.shape
    if not _stores_votes(u, weight):
        kept, lanes = passes - 1 if is_training and batch * children * parents <= MOST_KEPT else 0, padded(batch)
        saved = (passes, 2, parents, out_dim, lanes), (children, in_dim, lanes), (kept, children, parents, lanes)
        return [(batch, parents, out_dim), *saved]
    is_folded, size = batch < LANES, parents * out_dim
    blocks = batch if is_folded else (batch + LANES - 1) // LANES
    rows = (children + LANES - 1) // LANES * LANES if is_folded else children
    return [(batch, parents, out_dim), (blocks, passes, 2, size, LANES), (rows, batch, size), (0,)]


def _stores_votes(u: Tensor, weight: Tensor) -> bool:
    batch, children, in_dim = u.shape
    is_large = batch > 0 and children * weight.shape[1] * weight.shape[2] * in_dim > _SMALL
    return is_large and in_dim * padded(batch) >= _WIDE * batch and votes_are_small(u, weight, _MOST_STORED)


def _path(u: Tensor, weight: Tensor) -> Any:
    if not _stores_votes(u, weight):
        return swept
    from capsnet.ops.routing.cpu import stored

    return stored
