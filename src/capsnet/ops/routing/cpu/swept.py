"""Routing by agreement with one sweep for each pass, which stores no votes.

`state` is (passes, 2, J, E, B): each pass's weighted sums, and the total of the parents up to it.
"""

from functools import cache
from typing import Any

from torch import Tensor

from capsnet.ops.capsule_kernels import run, squash
from capsnet.ops.sweep import passes
from capsnet.ops.sweep.cpu.layout import copy_samples_last
from capsnet.ops.sweep.formula import VOTES, Formula, Layer, Output, apply, given, given_like, softmax
from capsnet.ops.transposed import contiguous


def forward(
    result: Tensor, u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, state: Tensor,
    children: Tensor, count: int, leaky: bool,
) -> None:  # fmt: skip
    layer, (sums, totals) = _layer(children, weight, u.shape[0]), _unpacked(state)
    children[..., u.shape[0] :] = 0
    copy_samples_last(layer.u, u)
    for r in range(count):
        (summed,) = passes.forward(layer, *_pass(layer, prior, totals[r - 1] if r else None, leaky, False))
        (parents,) = run(squash, sums[r].copy_(summed if bias is None else summed + bias))
        totals[r].copy_(totals[r - 1] + parents if r else parents)
    result.copy_(parents)


def backward(
    grad: Tensor, u: Tensor, weight: Tensor, prior: Tensor | None, state: Tensor, children: Tensor, leaky: bool,
    detach: bool, wanted: list[bool],
) -> list[Any]:  # fmt: skip
    layer, (sums, totals), last = _layer(children, weight, u.shape[0]), _unpacked(state), state.shape[0] - 1
    terms, by_prior, by_bias = [], [], []
    for r in range(last, last - 1 if detach else -1, -1):
        (grad_sums,) = run(squash, sums[r], grad)
        outputs, inputs = _pass(layer, prior, totals[r - 1] if r else None, leaky, detach)
        grads, own = passes.backward(layer, outputs, inputs, [grad_sums], [wanted[2], True][: len(inputs)])
        terms += own
        by_prior.append(grads[0])
        by_bias.append(grad_sums)
        if r and not detach:  # an earlier pass's parents are in the total of every later one
            grad = grads[1] if r == last else grad + grads[1]  # type: ignore[assignment, operator]
    grad_u, grad_weight = passes.vote_gradients(layer, terms, wanted[:2])
    return [
        wanted[0] and contiguous(grad_u),
        grad_weight,
        wanted[2] and sum(by_prior).view(u.shape[1], -1),  # type: ignore[arg-type, attr-defined]
        wanted[3] and sum(x.sum(0) for x in by_bias),
    ]


def _layer(children: Tensor, weight: Tensor, batch: int) -> Layer:
    return Layer(children.movedim(-1, 0)[:batch], weight.contiguous(), "cpu")


def _unpacked(state: Tensor) -> list[tuple[Tensor, ...]]:
    """The sums and the totals, each (B, J, E) for each pass."""
    return [kind.unbind() for kind in state.movedim(-1, 2).unbind(1)]


def _pass(
    layer: Layer, prior: Tensor | None, total: Tensor | None, leaky: bool, detach: bool
) -> tuple[tuple[Output, ...], list[Tensor]]:
    """The sweep of one pass, and its inputs: the prior or else the uniform coupling, and after the first the total."""
    uniform = 1 / (layer.weight.shape[1] + leaky)
    first = layer.weight.new_full((1, 1, 1), uniform) if prior is None else prior[None]
    outputs = _weighted_sum(None if prior is None else given_like(0, first.shape), total is not None, leaky, detach)
    return outputs, [first] if total is None else [first, total]


@cache
def _weighted_sum(prior: Formula | None, has_total: bool, leaky: bool, detach: bool) -> tuple[Output, ...]:
    logits = [] if prior is None else [prior]
    if has_total:
        agreement = apply("sum_e", VOTES * given(1, "bje"))
        logits.append(apply("detach", agreement) if detach else agreement)
    couplings = softmax(sum(logits[1:], logits[0]), leaky) if logits else given(0, "")
    return (Output(couplings * VOTES, "bje"),)
