"""Lays out the buffers and runs the kernels. This imports numba, so import it late."""

import torch
from torch import Tensor

from capsnet.ops.cpu.buffers import scratch
from capsnet.ops.cpu.routing.backward import route_backward
from capsnet.ops.cpu.routing.forward import route
from capsnet.ops.cpu.routing.records import Backward, Forward, Layer
from capsnet.ops.cpu.simd import LANES
from capsnet.ops.cpu.threads import parts_for

_TILE_BYTES = 2**16  # of matrices in use at a time: they and their gradients fit in any second-level cache
_SWEEP_GRAIN = 2**14  # vector multiply-adds that are worth waking a thread for
_CHILDREN_GRAIN = 4  # a part's sums must be cleared and joined, which costs about as much as a child
_FACTOR_BYTES = 2**27  # the backward pass takes as many samples at a time as fit in this, or in half the weight
_WIDE = 32  # from this D on, a vote is cheaper to read from memory than to work out again


def saved_shapes(u: Tensor, weight: Tensor, passes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of what the backward pass needs: `Layer.state`, and the votes where they are small beside the rest."""
    batch, children, in_dim = u.shape
    types, parents, out_dim, _ = weight.shape
    size = parents * out_dim
    voted = in_dim >= _WIDE and types == children and batch * size <= 2 * (batch + size) * in_dim
    return ((batch + LANES - 1) // LANES, passes, 2, size, LANES), (children if voted else 0, batch, size)


def forward(
    u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, passes: int, leaky: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The parents, and the two tensors of `saved_shapes`."""
    state, votes = map(u.new_empty, saved_shapes(u, weight, passes))
    result = u.new_empty((u.shape[0], *weight.shape[1:3]))
    if voted := votes.numel() > 0:
        u = torch.bmm(u.transpose(0, 1), weight.flatten(1, 2).mT, out=votes).transpose(0, 1)
    parts = _parts(u, weight)
    outputs = Forward(bias is not None, result if bias is None else bias.contiguous(), result)
    route(parts, 2 * passes, u.dtype, _layer(u, weight, prior, state, leaky, voted, parts), outputs)
    return result, state, votes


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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of u, the weight, the prior and the bias. One that is not wanted is empty."""
    if not state.is_contiguous() or state.data_ptr() % 64:  # a hook on saved tensors may have moved it
        state = state.clone(memory_format=torch.contiguous_format)
    if votes.numel() == 0:
        return _backward_by_kernel(grad, u, weight, prior, state, leaky, detach, False, wanted)
    grad_votes, _, grad_prior, grad_bias = _backward_by_kernel(
        grad, votes.transpose(0, 1), weight, prior, state, leaky, detach, True, [True, False, *wanted[2:]]
    )
    grad_u, grad_weight = u.new_empty(0), u.new_empty(weight.shape if wanted[1] else 0)
    if wanted[0]:  # `out` keeps autocast away
        by_child = u.new_empty(u.shape[1], u.shape[0], u.shape[2])
        grad_u = torch.bmm(grad_votes.transpose(0, 1), weight.flatten(1, 2), out=by_child).transpose(0, 1).contiguous()
    if wanted[1]:
        torch.bmm(grad_votes.permute(1, 2, 0), u.transpose(0, 1), out=grad_weight.flatten(1, 2))
    return grad_u, grad_weight, grad_prior, grad_bias


def _backward_by_kernel(
    grad: Tensor,
    u: Tensor,
    weight: Tensor,
    prior: Tensor | None,
    state: Tensor,
    leaky: bool,
    detach: bool,
    voted: bool,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    wants_u, wants_weight, wants_prior, wants_bias = wanted
    batch, children, _ = u.shape
    types, parents, out_dim, _ = weight.shape
    blocks, passes = state.shape[:2]
    start = passes - 1 if detach else 0  # the first pass that has a gradient
    earliest = start if detach or prior is not None else 1  # uniform couplings need no room
    parts, shared = _parts(u, weight), types < children
    new_weight = u.new_zeros if shared or batch == 0 else u.new_empty
    grad_u = u.new_empty(u.shape if wants_u else 0)
    grad_weight = new_weight((parts if shared else 1, *weight.shape) if wants_weight else (1, 0))
    grad_prior = u.new_zeros((children, parents) if wants_prior else 0)
    grad_bias = u.new_zeros((parents, out_dim) if wants_bias else 0)

    factor_shape = (children, passes - earliest, 2, parents, LANES)
    block_bytes = children * passes * 2 * parents * LANES * u.element_size()
    step = max(1, max(_FACTOR_BYTES, weight.nbytes // 2) // block_bytes)
    all_factors = scratch("routing factors", (min(step, blocks), *factor_shape), u.dtype)
    for first in range(0, blocks, step):
        chunk = [u, grad, grad_u, state, all_factors]
        if step < blocks:
            chunk = [x[first * LANES : (first + step) * LANES] for x in chunk[:3]]
            chunk += [state[first : first + step], all_factors[: blocks - first]]
        layer = _layer(chunk[0], weight, prior, chunk[3], leaky, voted, parts)
        terms, factors = scratch("routing terms", (layer.blocks, passes, 2, parents, out_dim, LANES), u.dtype), chunk[4]
        flags = (detach, wants_u, wants_weight, shared or first > 0, earliest)
        gradients = Backward(*flags, chunk[1].contiguous(), terms, factors, chunk[2], grad_weight)
        route_backward(parts, 2 * (passes - start), u.dtype, layer, gradients)
        # Lanes past the last sample hold zeros in both.
        if wants_prior:
            grad_prior += factors[:, :, :, 0].sum((0, 2)).sum(-1)
        if wants_bias:
            grad_bias += terms[:, start:, 1].sum((0, 1, 4))
    return grad_u, grad_weight.sum(0) if shared else grad_weight[0], grad_prior, grad_bias


def _parts(u: Tensor, weight: Tensor) -> int:
    batch, children, _ = u.shape
    work = (batch + LANES - 1) // LANES * children * (weight.numel() // weight.shape[0])
    return min(parts_for(work, _SWEEP_GRAIN), parts_for(children, _CHILDREN_GRAIN))


def _layer(
    u: Tensor, weight: Tensor, prior: Tensor | None, state: Tensor, leaky: bool, voted: bool, parts: int
) -> Layer:
    batch, children, in_dim = u.shape
    types, parents, out_dim, _ = weight.shape
    blocks, passes, _, size, _ = state.shape
    if u.stride(2) != 1:
        u = u.contiguous()
    chunks = -(-in_dim // LANES)
    tile = 1 if voted else max(1, min(children, _TILE_BYTES // (size * chunks * LANES * u.element_size())))
    padded = size * chunks if in_dim % LANES and not voted else 0
    work_size = 2 * size + parents + tile * (in_dim + chunks * LANES + padded) + 8  # 8 keep the parts' lines apart
    return Layer(
        batch=batch,
        blocks=blocks,
        children=children,
        types=types,
        parents=parents,
        out_dim=out_dim,
        in_dim=in_dim,
        passes=passes,
        leaky=leaky,
        has_prior=prior is not None,
        voted=voted,
        tile=tile,
        sample_step=u.stride(0),
        child_step=u.stride(1),
        u=u,
        weight=u if voted else weight.contiguous(),
        prior=u if prior is None else prior.contiguous(),
        lanes=scratch("routing lanes", (blocks, children, in_dim, LANES), u.dtype),
        state=state,
        pieces=scratch("routing pieces", (parts, blocks, size, LANES), u.dtype),
        work=scratch("routing work", (parts, work_size, LANES), u.dtype),
        work_size=work_size,
    )
