"""Routing by agreement with one sweep for each pass, which stores no votes.

What is saved for the backward pass has the samples innermost, and padded:

    state (passes, 2, J, E, B): each pass's weighted sums, and the total of the parents up to it
    children (I, D, B)
    couplings (passes − 1, I, J, B), after the first pass. If there are none, they are worked out again
"""

from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from capsnet.ops.jit.buffers import recycled
from capsnet.ops.routing.cpu.between import finish_pass, start_backward
from capsnet.ops.sweep.cpu.launch import sweep
from capsnet.ops.sweep.cpu.layout import copy_samples_last
from capsnet.ops.sweep.formula import VOTES, Formula, Layer, Output, apply, given, given_like, softmax
from capsnet.ops.sweep.passes import Term, vote_gradients
from capsnet.ops.transposed import contiguous

# A pass's inputs. Without a prior, the first is the coupling that all have in the first pass.
UNIFORM, TOTAL, GRAD_SUMS = given(0, ""), given(1, "bje"), given(2, "bje")
COUPLINGS, GRAD_LOGITS = given(3, "bij"), given(4, "bij")


class Pass(NamedTuple):
    prior: Formula | None
    is_first: bool
    leaky: bool
    is_kept: bool  # its couplings are

    @property
    def couplings(self) -> Formula:
        if self.is_first:
            return UNIFORM if self.prior is None else softmax(self.prior, self.leaky)
        agreement = apply("sum_e", VOTES * TOTAL)
        return softmax(agreement if self.prior is None else agreement + self.prior, self.leaky)


@cache
def _forward_sweep(one: Pass) -> tuple[Output, ...]:
    return Output(one.couplings * VOTES, "bje"), *[Output(one.couplings, "bij")] * one.is_kept


@cache
def _backward_sweep(one: Pass, wants_total: bool, wants_prior: bool) -> tuple[tuple[Output, ...], Formula]:
    """The gradients of the total and of the logits, where they are needed, and the pass's term of the votes'."""
    couplings, grad_couplings = COUPLINGS if one.is_kept else one.couplings, apply("sum_e", VOTES * GRAD_SUMS)
    grad_logits = couplings * (grad_couplings - apply("sum_j", couplings * grad_couplings))
    outputs = [Output(grad_logits * VOTES, "bje")] * wants_total
    outputs += [Output(grad_logits, "bij")] * (wants_prior or (wants_total and one.is_kept))
    by_votes = couplings * GRAD_SUMS
    return tuple(outputs), by_votes + (GRAD_LOGITS if one.is_kept else grad_logits) * TOTAL if wants_total else by_votes


def forward(
    result: Tensor, u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, saved: list[Tensor],
    count: int, leaky: bool,
) -> None:  # fmt: skip
    layer, sums, totals, couplings = _unpacked(saved, weight, u.shape[0])
    if saved[1].shape[2] > u.shape[0]:
        saved[1][..., u.shape[0] :] = 0
    copy_samples_last(layer.u, u)
    (first, logits), bias = _start(weight, prior, leaky), None if bias is None else bias.contiguous()
    for r in range(count):
        one = Pass(logits, r == 0, leaky, r > 0 and bool(couplings))
        parts = sweep(layer, _forward_sweep(one), [first, totals[r - 1]], couplings[r - 1] if one.is_kept else None)[0]
        finish_pass(parts, bias, totals[r - 1] if 0 < r < count - 1 else None, sums[r], totals[r])
    result.copy_(totals[-1])  # which no later pass needs, so it holds the last parents alone


def backward(
    grad: Tensor, u: Tensor, weight: Tensor, prior: Tensor | None, saved: list[Tensor], leaky: bool, detach: bool,
    wanted: list[bool],
) -> list[Any]:  # fmt: skip
    layer, sums, totals, couplings = _unpacked([x.contiguous() for x in saved], weight, u.shape[0])
    (first, logits), last = _start(weight, prior, leaky), len(sums) - 1
    grads = recycled(saved[0].shape, u.dtype).movedim(-1, 2)[:, :, : u.shape[0]]
    grad_parents, grad_sums = (x.unbind() for x in grads.unbind(1))
    parts, terms, by_prior = [copy_samples_last(grad_parents[last], grad)], [], []
    for r in range(last, last - 1 if detach else -1, -1):
        # An earlier pass's parents are in the total of every later one.
        start_backward(parts, grad_parents[r + 1] if r + 1 < last else None, sums[r], grad_parents[r], grad_sums[r])
        one = Pass(logits, r == 0, leaky, r > 0 and bool(couplings))
        outputs, by_votes = _backward_sweep(one, r > 0 and not detach, wanted[2])
        inputs = [first, totals[r - 1], grad_sums[r], *couplings[r - 1 : r] * one.is_kept]
        if outputs:
            parts, *_ = results = sweep(layer, outputs, inputs)
            inputs += results[-1] * one.is_kept
            by_prior += [results[-1][0].sum(0)] if wanted[2] else []
        terms.append(Term(by_votes, inputs))
    grad_u, grad_weight = vote_gradients(layer, terms, wanted[:2])
    grad_bias = wanted[3] and grads[last if detach else 0 :, 1].sum((0, 1))
    return [wanted[0] and contiguous(grad_u), grad_weight, sum(by_prior), grad_bias]


def _unpacked(saved: list[Tensor], weight: Tensor, batch: int) -> tuple[Any, ...]:
    """The layer, and for each pass its sums, its total and its couplings, all with the samples as their first axis."""
    state, children, couplings = saved
    sums, totals = (x.unbind() for x in state.movedim(-1, 2)[:, :, :batch].unbind(1))
    layer = Layer(children.movedim(-1, 0)[:batch], weight.contiguous(), "cpu")
    return layer, sums, totals, couplings.movedim(-1, 1)[:, :batch].unbind()


def _start(weight: Tensor, prior: Tensor | None, leaky: bool) -> tuple[Tensor, Formula | None]:
    """A pass's first input, and the prior as a formula."""
    if prior is None:
        return weight.new_full((1, 1, 1), 1 / (weight.shape[1] + leaky)), None
    return prior[None], given_like(0, (1, *prior.shape))
