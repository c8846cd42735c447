"""The kernel for the gradients of the weight and the prior: one launch, after every pass has been walked back."""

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
)


@triton.jit
def _add_pass(
    grad, grad_logits, matrices, u, prior, totals, log_norms, grad_sums, mean_grads, first, j, B, I, J, leak,
    detach: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Add one pass's part, over all samples, to the gradients of a tile's matrices and logits."""
    for first_sample in range(0, B, tile.samples):
        b = first_sample + tl.arange(0, tile.samples)
        parent, scalars = parents_at(b, j, B, J, tile), scalars_at(b, first, B, I, tile)
        children = load(u, children_at(b, first, B, I, tile))
        grad_sum = load(grad_sums, parent)
        logits = tl.zeros((tile.samples, tile.children), tl.float32)
        if totals is not None:
            total = load(totals, parent)
            logits = agreement(children, matrices, total, tile)
        couplings = couple(add_prior(logits, prior, first, j, I, J, tile), load_log_norms(log_norms, scalars, J, leak))
        grad += dot(tl.trans(grad_sum), children * spread(couplings, tile), tile)
        if log_norms is not None:
            by_logits = couplings * (agreement(children, matrices, grad_sum, tile) - load(mean_grads, scalars))
            grad_logits += by_logits
            if totals is not None and not detach:
                grad += dot(tl.trans(total), children * spread(by_logits, tile), tile)
    return grad, grad_logits


@kernel
def weight_backward(
    u, weight, prior, totals, log_norms, grad_sums, mean_grads, grad_weight, grad_prior,
    B, I, T, J, leak, splits, passes, detach: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Write `grad_weight` and `grad_prior`, given every pass's tensors as `launch.State` stacks them.

    `grad_weight` has `splits` × T slots, and child i adds to slot i % slots, so that a few shared matrices still make
    many programs. There is no race: a program owns one parent's part of a tile of slots and, in `grad_prior`, of the
    children that add to those slots. It reads neither output.
    """
    j, first_slot = tl.program_id(0) % J, tl.program_id(0) // J * tile.children
    slots = splits * T
    matrices = load(weight, matrices_at(first_slot, j, slots, T, J, tile))
    grad = tl.zeros((tile.rows, tile.columns), tl.float32)
    for first in range(first_slot, I, slots):
        grad_logits = tl.zeros((tile.samples, tile.children), tl.float32)
        if not detach:
            grad, grad_logits = _add_pass(
                grad, grad_logits, matrices, u, prior, None, None if prior is None else log_norms, grad_sums,
                mean_grads, first, j, B, I, J, leak, detach, tile,
            )  # fmt: skip
        for r in range(passes - 1 if detach else 1, passes):
            stride = B * J * tile.parent_dim
            skipped = (r - 1 if prior is None else r) * B * I
            grad, grad_logits = _add_pass(
                grad, grad_logits, matrices, u, prior, totals + (r - 1) * stride, log_norms + skipped,
                grad_sums + r * stride, mean_grads + skipped, first, j, B, I, J, leak, detach, tile,
            )  # fmt: skip
        if prior is not None:
            k = tl.arange(0, tile.children)
            owned = (first_slot + k < slots) & (first + k < I)
            tl.store(grad_prior + (first + k) * J + j, tl.sum(grad_logits, 0), owned)
    store(grad_weight, matrices_at(first_slot, j, slots, slots, J, tile), grad)
