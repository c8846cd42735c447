"""The kernels that sweep over children and parents.

In a pass, logit[b, i, j] = prior[i, j] + vote[b, i, j] · totals[b, j], where `totals` is the sum of the earlier passes'
outputs. Each kernel recomputes the couplings from that and from `log_norms`, one number for each sample and child.
`totals` is None in the first pass, and so is `log_norms` unless there is a prior.

No kernel has a race: every output element has one owning program, named in the docstring, and no program reads what
another writes in the same launch.
"""

# Triton gives annotations a meaning of its own, so kernels mark only their compile-time constants.
# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201, ANN202, E741

import triton
import triton.language as tl

from capsnet.ops.triton.blocks import (
    add_prior,
    agreement,
    children_at,
    couple,
    dot,
    kernel,
    load,
    load_log_norms,
    matrices_at,
    parents_at,
    scalars_at,
    spread,
    store,
    sum_components,
    weighted_votes,
)


@triton.jit
def _own_children(B, tile: tl.constexpr):
    """This program's samples and first child. Neighbouring programs share matrices, which then stay in the cache."""
    groups = tl.cdiv(B, tile.samples)
    b = tl.program_id(0) % groups * tile.samples + tl.arange(0, tile.samples)
    return b, tl.program_id(0) // groups * tile.children


@kernel
def normalise(u, weight, prior, totals, log_norms, B, I, T, J, leak, tile: tl.constexpr):
    """Write `log_norms`, by a running log-sum-exp over the parents. A program owns a tile of samples and children."""
    b, first = _own_children(B, tile)
    children = load(u, children_at(b, first, B, I, tile))
    zeros = tl.zeros((tile.samples, tile.children), tl.float32)
    peak = zeros + tl.where(leak == 1, 0.0, -3e38)  # finite, so that a prior of -inf gives no NaN
    norm = zeros + leak
    for j in range(J):
        logits = zeros
        if totals is not None:
            matrices = load(weight, matrices_at(first, j, I, T, J, tile))
            logits = agreement(children, matrices, load(totals, parents_at(b, j, B, J, tile)), tile)
        logits = add_prior(logits, prior, first, j, I, J, tile)
        higher = tl.maximum(peak, logits)
        norm = norm * tl.exp(peak - higher) + tl.exp(logits - higher)
        peak = higher
    store(log_norms, scalars_at(b, first, B, I, tile), peak + tl.log(norm))


@kernel
def sum_votes(
    u, weight, prior, totals, log_norms, grad_sums, mean_grads, partials, B, I, T, J, leak, splits, tile: tl.constexpr
):
    """Sum the votes weighted by their couplings or, given `grad_sums`, by the gradients of their logits.

    A program takes one parent, a tile of samples and every `splits`-th tile of children. It owns that part of
    `partials`, (splits, B, J, E).
    """
    j, rest = tl.program_id(0) % J, tl.program_id(0) // J
    groups = tl.cdiv(B, tile.samples)
    b, split = rest % groups * tile.samples + tl.arange(0, tile.samples), rest // groups
    parent = parents_at(b, j, B, J, tile)
    if totals is not None:
        total = load(totals, parent)
    if grad_sums is not None:
        grad_sum = load(grad_sums, parent)
    result = tl.zeros((tile.samples, tile.rows), tl.float32)
    for first in range(split * tile.children, I, splits * tile.children):
        children = load(u, children_at(b, first, B, I, tile))
        matrices = load(weight, matrices_at(first, j, I, T, J, tile))
        scalars = scalars_at(b, first, B, I, tile)
        logits = tl.zeros((tile.samples, tile.children), tl.float32)
        if totals is not None:
            logits = agreement(children, matrices, total, tile)
        shares = couple(add_prior(logits, prior, first, j, I, J, tile), load_log_norms(log_norms, scalars, J, leak))
        if grad_sums is not None:
            shares *= agreement(children, matrices, grad_sum, tile) - load(mean_grads, scalars)
        result += weighted_votes(children, matrices, shares, tile)
    store(partials + split * B * J * tile.parent_dim, parent, result)


@kernel
def children_backward(
    u, weight, prior, totals, log_norms, grad_sums, mean_grads, grad_u, B, I, T, J, leak, accumulate,
    detach: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Add one pass's part to `grad_u`, and write `mean_grads` = Σ_j coupling × the coupling's gradient.

    A logit's gradient is coupling × (the coupling's gradient − mean_grad). The mean is known only after the last
    parent, so its factor is summed apart. A program owns a tile of samples and children, in both outputs.
    """
    b, first = _own_children(B, tile)
    own, scalars = children_at(b, first, B, I, tile), scalars_at(b, first, B, I, tile)
    children = load(u, own)
    log_norm = load_log_norms(log_norms, scalars, J, leak)
    mean_grad = tl.zeros((tile.samples, tile.children), tl.float32)
    grad = tl.zeros((tile.samples, tile.columns), tl.float32)
    mean_expected = tl.zeros((tile.samples, tile.columns), tl.float32)
    for j in range(J):
        matrices = load(weight, matrices_at(first, j, I, T, J, tile))
        parent = parents_at(b, j, B, J, tile)
        logits = tl.zeros((tile.samples, tile.children), tl.float32)
        if totals is not None:
            expected = dot(load(totals, parent), matrices, tile)  # the child that would agree best
            logits = sum_components(children * expected, tile)
        couplings = couple(add_prior(logits, prior, first, j, I, J, tile), log_norm)
        pulled = dot(load(grad_sums, parent), matrices, tile)
        weighted = couplings * sum_components(children * pulled, tile)
        mean_grad += weighted
        grad += spread(couplings, tile) * pulled
        if totals is not None and not detach:
            grad += spread(weighted, tile) * expected
            mean_expected += spread(couplings, tile) * expected
    if totals is not None and not detach:
        grad -= spread(mean_grad, tile) * mean_expected
    if accumulate:
        grad += load(grad_u, own)
    store(grad_u, own, grad)
    if log_norms is not None:
        store(mean_grads, scalars, mean_grad)
