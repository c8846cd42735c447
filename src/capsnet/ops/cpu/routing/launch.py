"""Lays out the buffers and runs the kernels. This imports numba, so import it late."""

from typing import NamedTuple

from torch import Tensor

from capsnet.ops.cpu.buffers import scratch
from capsnet.ops.cpu.routing.backward import route_backward
from capsnet.ops.cpu.routing.forward import route
from capsnet.ops.cpu.routing.records import Backward, Forward, Layer
from capsnet.ops.cpu.simd import LANES
from capsnet.ops.cpu.threads import parts_for

_TILE_BYTES = 2**18  # of matrices in use at a time, which a second-level cache holds
_SWEEP_GRAIN = 2**14  # vector multiply-adds that are worth waking a thread for
_CHILDREN_GRAIN = 4  # a part's sums must be cleared and joined, which costs about as much as a child
_FACTOR_BYTES = 2**27  # the backward pass takes as many samples at a time as fit in this, or in half the weight


class Operands(NamedTuple):
    """The tensors of `Layer`, which explains `voted` and `folded`. All but u are contiguous."""

    u: Tensor  # contiguous, or if voted, a transposed (I, B, J·E)
    weight: Tensor
    prior: Tensor | None
    state: Tensor
    leaky: bool
    voted: bool = False
    folded: bool = False


def forward(operands: Operands, bias: Tensor | None) -> Tensor:
    """Fill the state, and return the parents."""
    parts = _parts(operands)
    layer = _lay_out(operands, parts)
    result = layer.u.new_empty((layer.batch, layer.parents, layer.out_dim))
    outputs = Forward(bias is not None, result if bias is None else bias.contiguous(), result)
    route(parts, 2 * layer.passes, result.dtype, layer, outputs)
    return result


def backward(operands: Operands, grad: Tensor, detach: bool, wanted: list[bool]) -> list[Tensor]:
    """The gradients of u, the weight, the prior and the bias, each laid out as its operand, or empty if not wanted."""
    u, weight, prior, state, _, _, folded = operands
    wants_u, wants_weight, wants_prior, wants_bias = wanted
    blocks, passes = state.shape[:2]
    types, parents, out_dim, _ = weight.shape
    start = passes - 1 if detach else 0  # the first pass that has a gradient
    earliest = start if detach or prior is not None else 1  # uniform couplings need no room
    parts, shared = _parts(operands), types < u.shape[1]

    new_weight = u.new_zeros if shared or blocks == 0 else u.new_empty
    grad_weight = new_weight((parts if shared else 1, *weight.shape) if wants_weight else (1, 0))
    grad_u = u.new_empty_strided(u.shape, u.stride()) if wants_u else u.new_empty(0)
    grad_prior = u.new_zeros(prior.shape if prior is not None and wants_prior else 0)
    grad_bias = u.new_zeros((parents, out_dim) if wants_bias else 0)

    block_bytes = u.shape[1] * passes * 2 * parents * LANES * u.element_size()
    step = max(1, max(_FACTOR_BYTES, weight.nbytes // 2) // block_bytes)
    for first in range(0, blocks, step):
        samples = slice(first, first + step) if folded else slice(first * LANES, (first + step) * LANES)
        layer = _lay_out(operands._replace(u=u[samples], state=state[first : first + step]), parts)
        terms = scratch("routing terms", (layer.blocks, passes, 2, parents, out_dim, LANES), u.dtype)
        slots = (layer.blocks, layer.children, passes - earliest, 2)
        factors = scratch("routing factors", (*slots, parents, LANES), u.dtype)
        flags = (detach, wants_u, wants_weight, shared or first > 0, earliest)
        gradients = Backward(*flags, grad[samples].contiguous(), terms, factors, grad_u[samples], grad_weight)
        route_backward(parts, 2 * (passes - start), u.dtype, layer, gradients)
        # Lanes past the last sample hold zeros. Folded lanes all hold their sample's terms.
        if wants_prior:
            by_lane = factors[:, :, :, 0].sum((0, 2))
            grad_prior += by_lane if folded else by_lane.sum(-1)
        if wants_bias:
            grad_bias += terms[:, start:, 1, :, :, : 1 if folded else LANES].sum((0, 1, 4))
        del factors, gradients  # one too large to be kept must go before the next is made
    return [grad_u, grad_weight.sum(0) if shared else grad_weight[0], grad_prior, grad_bias]


def _parts(operands: Operands) -> int:
    _, children, in_dim = operands.u.shape
    blocks, _, _, size, _ = operands.state.shape
    children //= LANES if operands.folded else 1
    work = blocks * children * size * (4 if operands.voted else 4 + in_dim)
    return min(parts_for(work, _SWEEP_GRAIN), parts_for(children, _CHILDREN_GRAIN))


def _lay_out(operands: Operands, parts: int) -> Layer:
    u, weight, prior, state, leaky, voted, folded = operands
    batch, children, in_dim = u.shape
    types, parents, out_dim, _ = weight.shape
    blocks, passes, _, size, _ = state.shape
    sample_step, child_step, _ = u.stride() if voted else (children * in_dim, in_dim, 1)
    steps = (LANES * sample_step, sample_step, child_step)
    if folded:
        children, steps = children // LANES, (sample_step, child_step, LANES * child_step)
    chunks = -(-in_dim // LANES)
    tile = 1 if voted else max(1, min(children, _TILE_BYTES // (size * chunks * LANES * u.element_size())))
    padded = size * chunks if in_dim % LANES and not voted else 0
    work_size = 2 * size + parents + tile * (in_dim + chunks * LANES + padded) + 8  # 8 keep the parts' lines apart
    return Layer(
        *(batch, blocks, children, types, parents, out_dim, in_dim, passes),
        *(leaky, prior is not None, voted, folded, tile, *steps),
        u=u,
        weight=weight,
        prior=u if prior is None else prior,
        lanes=scratch("routing lanes", (blocks, children, in_dim, LANES), u.dtype),
        state=state,
        pieces=scratch("routing pieces", (parts, blocks, size, LANES), u.dtype),
        work=scratch("routing work", (parts, work_size, LANES), u.dtype),
        work_size=work_size,
    )
