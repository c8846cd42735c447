"""The kernels that end a pass: add up the partial sums in a fixed order, then squash or walk back through the squash.

There is no race: a program owns `tile.capsules` parents in every output, and no tensor is both read and written.
"""

# Triton gives annotations a meaning of its own, so kernels mark only their compile-time constants.
# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201, ANN202

import triton
import triton.language as tl

from capsnet.ops.triton.blocks import kernel, load, store


@triton.jit
def _own_capsules(B, J, tile: tl.constexpr):
    capsule, e = tl.program_id(0) * tile.capsules + tl.arange(0, tile.capsules), tl.arange(0, tile.rows)
    return capsule[:, None] * tile.parent_dim + e[None, :], (capsule < B * J)[:, None] & (e < tile.parent_dim)[None, :]


@triton.jit
def _add_partials(partials, own, size, splits):
    result = tl.zeros(own[0].shape, tl.float32)
    for first in range(0, splits, 8):  # eight loads in flight at once
        split = (first + tl.arange(0, 8))[:, None, None]
        result += tl.sum(load(partials, (split * size + own[0][None, :, :], (split < splits) & own[1][None, :, :])), 0)
    return result


@triton.jit
def _measure(s):
    """As in `ops.squash`: s times a shrink that keeps its square finite, the shrink, that square and its root."""
    shrink = 1 / tl.maximum(tl.max(tl.abs(s), 1, keep_dims=True), 1.0)
    shrunk = s * shrink
    square = tl.sum(shrunk * shrunk, 1, keep_dims=True)
    return shrunk, shrink, square, tl.sqrt(square + 1.0842022e-19)  # the root of the least normal float32


@kernel
def squash_forward(partials, bias, earlier, sums, totals, parents, B, J, splits, tile: tl.constexpr):
    """Write the pass's `sums`, its `parents`, and `totals` = `earlier` + `parents`."""
    own = _own_capsules(B, J, tile)
    s = _add_partials(partials, own, B * J * tile.parent_dim, splits)
    if bias is not None:
        s += load(bias, (own[0] % (J * tile.parent_dim), own[1]))
    store(sums, own, s)
    shrunk, shrink, square, length = _measure(s)
    v = shrunk * (length / (shrink * shrink + square))
    store(parents, own, v)
    if earlier is not None:
        v += load(earlier, own)
    store(totals, own, v)


@kernel
def squash_backward(partials, later, sums, grad_totals, grad_sums, B, J, splits, tile: tl.constexpr):
    """Write the gradient of the pass's output, `grad_totals` = `later` + Σ `partials`, and from it `grad_sums`."""
    own = _own_capsules(B, J, tile)
    grad = _add_partials(partials, own, B * J * tile.parent_dim, splits)
    if later is not None:
        grad += load(later, own)
    store(grad_totals, own, grad)
    shrunk, shrink, square, length = _measure(load(sums, own))
    denominator = shrink * shrink + square
    along = tl.sum(shrunk * grad, 1, keep_dims=True) / length * (shrink * shrink - square) / denominator
    store(grad_sums, own, shrink / denominator * (length * grad + along * shrunk))
