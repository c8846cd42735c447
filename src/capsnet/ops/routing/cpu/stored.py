"""Routing by agreement on stored votes: lays out the buffers, and runs the kernels. This loads numba.

The votes are (I, B, J·E), with children ordered by type and then by position.
"""

from typing import Any

import torch
from torch import Tensor

from capsnet.ops.jit.buffers import scratch
from capsnet.ops.jit.simd import LANES
from capsnet.ops.jit.threads import parts_for
from capsnet.ops.routing.cpu.kernels import BackwardRecord, ForwardRecord, LayerRecord, route, route_backward

_GRAIN = 2**12  # vectors of votes that are worth waking a thread for
_CHILDREN_GRAIN = 4  # a part's sums must be cleared and joined, which costs about as much as a child


def forward(
    result: Tensor, u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, saved: list[Tensor],
    passes: int, leaky: bool,
) -> None:  # fmt: skip
    (state, votes, _), children, types = saved, u.shape[1], weight.shape[0]
    if len(votes) > children:
        votes[children:] = 0
    # Here and below, `out` keeps autocast away.
    torch.bmm(_by_type(u, types), weight.flatten(1, 2).mT, out=votes[:children].view(types, -1, votes.shape[2]))
    parts, layer = _lay_out(weight, prior, state, votes, leaky)
    outputs = ForwardRecord(bias is not None, result if bias is None else bias.contiguous(), result)
    route(parts, 2 * passes, u.dtype, layer, outputs)


def backward(
    grad: Tensor, u: Tensor, weight: Tensor, prior: Tensor | None, saved: list[Tensor], leaky: bool,
    detach: bool, wanted: list[bool],
) -> list[Any]:  # fmt: skip
    state, votes, _ = saved
    if not state.is_contiguous() or state.data_ptr() % 64:  # a hook on saved tensors may have moved it
        state = state.clone(memory_format=torch.contiguous_format)
    parts, layer = _lay_out(weight, prior, state, votes.contiguous(), leaky)
    (batch, children, in_dim), types = u.shape, weight.shape[0]
    start = layer.passes - 1 if detach else 0  # the first pass that has a gradient
    terms = scratch("routing terms", (layer.blocks, layer.passes, 2, *weight.shape[1:3], LANES), u.dtype)
    slots = (layer.blocks, layer.children, layer.passes - start, 2, layer.parents, LANES)
    factors, grad_votes = scratch("routing factors", slots, u.dtype), u.new_empty(votes.shape)
    gradients = BackwardRecord(start, grad.contiguous(), terms, factors, grad_votes)
    route_backward(parts, 2 * (layer.passes - start), u.dtype, layer, gradients)

    grad_votes = grad_votes[:children].view(types, -1, votes.shape[2])
    grads: list[Any] = [None] * 4
    if wanted[0]:
        by_type = torch.bmm(grad_votes, weight.flatten(1, 2), out=u.new_empty((*grad_votes.shape[:2], in_dim)))
        grads[0] = by_type.view(types, -1, batch, in_dim).permute(2, 1, 0, 3).reshape(u.shape)
    if wanted[1]:
        grads[1] = u.new_empty(weight.shape)
        torch.bmm(grad_votes.mT, _by_type(u, types), out=grads[1].flatten(1, 2))
    # Lanes past the last sample hold zeros. Folded lanes all hold their sample's terms.
    if wanted[2]:
        by_lane = factors[:, :, :, 0].sum((0, 2))
        by_child = by_lane.mT.flatten(0, 1)[:children] if layer.folded else by_lane.sum(-1)
        grads[2] = _by_type(by_child[None], children // types).reshape(children, -1)
    if wanted[3]:
        grads[3] = terms[:, start:, 1, :, :, : 1 if layer.folded else LANES].sum((0, 1, 4))
    return grads


def _by_type(x: Tensor, types: int) -> Tensor:
    """(B, positions · T, n) as (T, positions · B, n)."""
    if x.shape[1] == types:
        return x.transpose(0, 1)
    return x.unflatten(1, (-1, types)).permute(2, 1, 0, 3).flatten(1, 2)


def _lay_out(
    weight: Tensor, prior: Tensor | None, state: Tensor, votes: Tensor, leaky: bool
) -> tuple[int, LayerRecord]:
    """The number of parts, and what the kernels are told of the layer."""
    (children, batch, size), (blocks, passes, *_) = votes.shape, state.shape
    folded, (parents, out_dim) = batch < LANES, weight.shape[1:3]
    if prior is not None:
        prior = _by_type(prior[None], weight.shape[0]).reshape(prior.shape).contiguous()
        if folded:
            padded = torch.nn.functional.pad(prior, (0, 0, 0, children - len(prior)))
            prior = padded.unflatten(0, (-1, LANES)).mT.clone(memory_format=torch.contiguous_format)
    steps = (size, batch * size, LANES * batch * size) if folded else (LANES * size, size, batch * size)
    children //= LANES if folded else 1
    parts = min(parts_for(blocks * children * size, _GRAIN), parts_for(children, _CHILDREN_GRAIN))
    return parts, LayerRecord(
        *(batch, blocks, children, parents, out_dim, passes, leaky, prior is not None, folded, *steps),
        votes=votes,
        prior=votes if prior is None else prior,
        lanes=scratch("routing lanes", (blocks, children, size, LANES), votes.dtype),
        state=state,
        partials=scratch("routing partials", (parts, blocks, size, LANES), votes.dtype),
        work=scratch("routing work", (parts, size + parents, LANES), votes.dtype),
    )
