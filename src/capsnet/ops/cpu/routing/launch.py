"""Lays out the buffers and runs the kernels in order. This imports numba, so import it late."""

from torch import Tensor

from capsnet.ops.cpu.buffers import scratch
from capsnet.ops.cpu.routing.lanes import from_lanes, to_lanes
from capsnet.ops.cpu.routing.squash import squash_backward, squash_sums
from capsnet.ops.cpu.routing.sweeps import gradient_sweep, sweep
from capsnet.ops.cpu.simd import LANES
from capsnet.ops.cpu.threads import parts_for

_TILE_BYTES = 2**16  # of matrices in use at a time: they and their gradients fit in any second-level cache
_SWEEP_GRAIN = 2**15  # vector multiply-adds that are worth waking a thread for
_COPY_GRAIN = 2**15  # numbers that are
_CHILDREN_GRAIN = 4  # a part's sums must be cleared and joined, which costs about as much as a child
_WIDE = 32  # from this D on, reading a vote from memory is cheaper than working it out again


def saved_shapes(u: Tensor, weight: Tensor, passes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of what the backward pass needs: each pass's sums and totals, and the votes of wide children."""
    batch, children, in_dim = u.shape
    _, parents, out_dim, _ = weight.shape
    blocks = (batch + LANES - 1) // LANES
    small_enough = blocks * LANES * children * parents * out_dim <= 2 * (u.numel() + weight.numel())
    stored_children = children if in_dim >= _WIDE and small_enough else 0
    return (2, passes, blocks, parents, out_dim, LANES), (blocks, stored_children, parents, out_dim, LANES)


def forward(
    u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, passes: int, leaky: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The parents, and the two tensors of `saved_shapes`."""
    state, votes = (u.new_empty(shape) for shape in saved_shapes(u, weight, passes))
    sums, totals = state.unbind()
    sizes = sums.shape[1:4]
    bias = u.new_zeros(sizes[1:]) if bias is None else bias.contiguous()
    parts, layer = _layer(u, weight, prior, totals, votes, leaky)
    pieces = scratch("routing pieces", (parts, *sizes, LANES), u.dtype)
    joining_parts = parts_for(pieces.numel(), _COPY_GRAIN)
    for current in range(passes):
        sweep(parts, *layer, current, False, pieces, pieces)
        squash_sums(joining_parts, pieces, bias, sums, totals, current, passes, parts, *sizes)
    return _from_lanes(totals[-1], len(u)), state, votes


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
    sums, totals = state.contiguous().unbind()
    passes, sizes = len(sums), sums.shape[1:4]
    parts, layer = _layer(u, weight, prior, totals, votes.contiguous(), leaky)
    pieces = scratch("routing pieces", (parts, *sizes, LANES), u.dtype).zero_()
    joining_parts = parts_for(pieces.numel(), _COPY_GRAIN)
    grad_sums = scratch("routing grad_sums", sums.shape, u.dtype)
    squash_backward(joining_parts, _to_lanes("routing grad", grad), sums, grad_sums, passes - 1, 1, *sizes)
    earliest = passes - 1 if detach else 0
    for current in range(passes - 1, earliest, -1):  # a pass's parents are in every later total, so the pieces add up
        sweep(parts, *layer, current, True, grad_sums, pieces)
        squash_backward(joining_parts, pieces, sums, grad_sums, current - 1, parts, *sizes)

    wants_u, wants_weight, wants_prior, wants_bias = wanted
    batch, children, in_dim = u.shape
    adds_weight = wants_weight and (len(weight) < children or batch == 0)
    grad_u = scratch("routing grad_u", (sizes[0], children, in_dim, LANES), u.dtype)
    grad_weight = u.new_zeros(parts, *weight.shape) if adds_weight else u.new_empty(weight.shape if wants_weight else 0)
    grad_prior = u.new_zeros((children, sizes[1]) if wants_prior else 0)
    if batch:
        gradient_sweep(parts, *layer, batch, passes, detach, grad_sums, grad_u, grad_weight, grad_prior, *wanted[:3])
    return (
        _from_lanes(grad_u, batch) if wants_u else u.new_empty(0),
        grad_weight.sum(0) if adds_weight else grad_weight,
        grad_prior,
        grad_sums[earliest:].sum((0, 1, 4)) if wants_bias else u.new_empty(0),
    )


def _layer(
    u: Tensor, weight: Tensor, prior: Tensor | None, totals: Tensor, votes: Tensor, leaky: bool
) -> tuple[int, tuple[Tensor | int, ...]]:
    """The number of parts, and the arguments that every sweep starts with."""
    blocks, children = totals.shape[1], u.shape[1]
    types, parents, out_dim, in_dim = weight.shape
    size = parents * out_dim
    parts = min(parts_for(blocks * children * size * in_dim, _SWEEP_GRAIN), parts_for(children, _CHILDREN_GRAIN))
    tile = max(1, min(children, _TILE_BYTES // (size * in_dim * u.element_size())))
    work_size = 2 * parents + 2 * size + LANES + tile * -(-in_dim // LANES) * size + 8  # the 8 keep parts' lines apart
    work = scratch("routing work", (parts, work_size, LANES), u.dtype)
    prior, prior_step = (u.new_zeros(parents), 0) if prior is None else (prior.contiguous(), parents)
    tensors = (_to_lanes("routing u", u), weight.contiguous(), prior, totals, votes, work)
    sizes = (blocks, children, types, parents, out_dim, in_dim)
    return parts, (*tensors, *sizes, prior_step, leaky, votes.numel() > 0, tile, work_size)


def _to_lanes(name: str, x: Tensor) -> Tensor:
    batch, rows, columns = x.shape
    lanes = scratch(name, (-(-batch // LANES), rows, columns, LANES), x.dtype)
    to_lanes(parts_for(lanes.numel(), _COPY_GRAIN), x.contiguous(), lanes, batch, rows * columns)
    return lanes


def _from_lanes(lanes: Tensor, batch: int) -> Tensor:
    _, rows, columns, _ = lanes.shape
    x = lanes.new_empty(batch, rows, columns)
    from_lanes(parts_for(x.numel(), _COPY_GRAIN), lanes, x, batch, rows * columns)
    return x
