"""Sweeps under autograd.

The kernels give the first backward derivative. Each sweep leaves its term of the votes' gradient with the layer, and
the node that all of them depend on turns the terms into gradients in one go. Higher derivatives go to the reference.
"""

from collections.abc import Sequence
from functools import cache, partial, reduce
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsnet.ops.checks import without_autocast
from capsnet.ops.internals import backward_call, is_plain_backward
from capsnet.ops.sweep.formula import (
    VOTES,
    Formula,
    Layer,
    Mean,
    Moments,
    Output,
    Program,
    apply,
    constant,
    dense_votes,
    differentiate,
    evaluate,
    given,
    renumbered,
    so_far,
    split_factors,
)
from capsnet.ops.transposed import contiguous

Terms = dict[int, list["Term"]]  # by backward pass, since one may stop short of the layer
MOST_KEPT = 2**22  # pairs of a child and a parent. Beyond it couplings are worked out again, so memory stays small


class Sweeps:
    """Runs sweeps over one layer's votes."""

    def __init__(self, u: Tensor, weight: Tensor, backend: str) -> None:
        self.weight, self.shape = weight, (*u.shape[:2], weight.shape[1])
        self.is_recorded = torch.is_grad_enabled()
        self._terms: Terms = {}
        self._backend = backend
        self._operands = _LayOut.apply(self._terms, self._backend, u, weight)

    def __call__(self, program: Program, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return _Sweep.apply(self._terms, self._backend, program, *self._operands, *inputs)

    def laid_out(self, x: Tensor) -> Tensor:
        """An input (B, I, J) as the back end reads it, so that each sweep need not copy it again."""
        return kernels(self._backend).lay_out_input(x)


def reference(program: Program, u: Tensor, weight: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The same results from stored votes."""
    with without_autocast(u.device):
        votes = torch.cat([dense_votes(vector, weight) for vector in u.split(weight.shape[3], 2)], 3)
        return evaluate(program, votes, inputs)


class _LayOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Terms, backend: str, u: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        ctx.terms, ctx.backend, ctx.is_contiguous = terms, backend, u.is_contiguous()
        ctx.set_materialize_grads(False)
        operands = kernels(backend).lay_out_children(u).detach(), kernels(backend).lay_out_weight(weight).detach()
        ctx.save_for_backward(*operands)
        return operands

    @staticmethod
    def backward(ctx: Any, grad_u: Tensor | None, grad_weight: Tensor | None) -> tuple[Tensor | None, ...]:
        layer = Layer._make([*ctx.saved_tensors, ctx.backend])
        with torch.no_grad():
            found = vote_gradients(layer, ctx.terms.pop(backward_call(), []), ctx.needs_input_grad[2:])
        if found[0] is not None and ctx.is_contiguous:
            found[0] = contiguous(found[0])
        direct = grad_u, grad_weight
        return None, None, *(x if y is None else y if x is None else x + y for x, y in zip(direct, found, strict=True))


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, terms: Terms, backend: str, program: Program, u: Tensor, weight: Tensor,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.terms, ctx.backend, ctx.program = terms, backend, program
        # Detached, because a view that a function has made may not be changed in place.
        results = tuple(x.detach() for x in _forward(Layer(u, weight, backend), program, inputs))
        if isinstance(program, Mean | Moments):
            ctx.save_for_backward(u, weight, *inputs, *results)
        elif any(ctx.needs_input_grad):
            read = differentiate(program, ctx.needs_input_grad[5:]).read
            ctx.save_for_backward(u, weight, *inputs, *(results[place] for place in read))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (u, weight, *saved), program, wanted = ctx.saved_tensors, ctx.program, ctx.needs_input_grad[5:]
        layer, inputs = Layer(u, weight, ctx.backend), saved[: len(wanted)]
        if not all(map(is_plain_backward, grads)):
            return None, None, None, *torch.func.vjp(partial(reference, program), u, weight, *inputs)[1](grads)
        sweep = program, inputs, [*grads, *saved[len(wanted) :]]
        if isinstance(program, Mean | Moments):
            sweep = _as_sums(program, inputs, saved[len(wanted) :], grads)
        found, terms = _backward(layer, *sweep, [*wanted, False][: len(sweep[1])])
        if any(ctx.needs_input_grad[3:5]):
            ctx.terms.setdefault(backward_call(), []).extend(terms)
        return *[None] * 5, *found[: len(wanted)]


class Term(NamedTuple):
    """One sweep's part of the votes' gradient. The parts are added up, and then meet the matrices once."""

    formula: Formula
    inputs: list[Tensor]


@cache
def kernels(backend: str) -> Any:
    """The module "cpu" or "triton". Triton may be missing, so it is imported only when it is needed."""
    return import_module(f"{__package__}.{backend}")


def _forward(layer: Layer, program: Program, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    outputs = _as_outputs(program)
    partials = kernels(layer.backend).sweep(layer, outputs, inputs)
    if isinstance(program, Moments):
        return _joined_moments(partials, program.least)
    sums = [_joined(parts, output.reduction) for parts, output in zip(partials, outputs, strict=True)]
    return (sums[0], sums[1] / sums[0].mT) if isinstance(program, Mean) else tuple(sums)


def _joined(parts: Sequence[Tensor], reduction: str) -> Tensor:
    """A card's many parts come as one tensor, and a CPU's few as a list."""
    if isinstance(parts, Tensor) and len(parts) > 1:
        return parts.amax(0) if reduction == "max" else parts.sum(0)
    return reduce(torch.maximum if reduction == "max" else torch.add, parts)


def _backward(
    layer: Layer, outputs: tuple[Output, ...], inputs: Sequence[Tensor], grads: Sequence[Tensor], wanted: Sequence[bool]
) -> tuple[list[Tensor | None], list[Term]]:
    """The gradients of the inputs that are wanted, and the term for the votes if there is one.

    `grads` are those of the outputs, followed by the results that the derivative reads.
    """
    places, by_inputs, by_votes, _ = differentiate(outputs, tuple(wanted))
    operands, factors = [*inputs, *grads], tuple[Output, ...]()
    if by_votes and by_inputs and layer.u.shape[:2].numel() * layer.weight.shape[1] <= MOST_KEPT:
        by_votes, factors = split_factors(by_votes, len(operands))
    results = _forward(layer, by_inputs + factors, operands) if by_inputs else ()
    found = {place: _summed_to(inputs[place], grad) for place, grad in zip(places, results, strict=False)}
    terms = [Term(by_votes, [*operands, *results[len(places) :]])] if by_votes else []
    return [found.get(place) for place in range(len(inputs))], terms


def _summed_to(operand: Tensor, grad: Tensor) -> Tensor:
    return grad if grad.shape == operand.shape else grad.sum_to_size(operand.shape)


def vote_gradients(layer: Layer, terms: Sequence[Term], wanted: Sequence[bool]) -> list[Any]:
    """The gradients of the children and the weight, each None unless it is wanted."""
    if not (terms and any(wanted)):
        return [None, None]
    formulas, inputs = [], dict[object, tuple[int, Tensor]]()  # a tensor that several terms read is passed once
    for formula, own in terms:
        places = [inputs.setdefault((x.data_ptr(), x.shape, x.stride()), (len(inputs), x))[0] for x in own]
        formulas.append(renumbered(formula, tuple(places)))
    by_votes = reduce(Formula.__add__, formulas)
    return kernels(layer.backend).gradients(layer, by_votes, [x for _, x in inputs.values()], wanted)


def _as_outputs(program: Program) -> tuple[Output, ...]:
    """Moments become Welford's running sums, which lose no digits however tight the votes are.

    They run as if the first vote were zero, with the weight `least`. `_joined_moments` finishes them.
    """
    if isinstance(program, Mean):
        return Output(program.weights, "bj"), Output(program.weights * VOTES, "bje")
    if not isinstance(program, Moments):
        return program
    mass = so_far(0, "bij", program.weights) + constant(program.least)
    share = program.weights * apply("reciprocal", mass + program.weights)
    deviation = VOTES - so_far(1, "bije", share)
    squares = mass * share * deviation * deviation
    return Output(program.weights, "bj"), Output(share * deviation, "bje"), Output(squares, "bje")


def _joined_moments(parts: Sequence[Sequence[Tensor]], least: float) -> tuple[Tensor, ...]:
    """The mass, the mean and the variance, given each of the three running sums in several parts."""
    mass, mean, squares = (x[0] for x in parts)
    if (count := len(parts[0])) > 1:
        masses, means, by_part = (x if isinstance(x, Tensor) else torch.stack(list(x)) for x in parts)
        mass, weights = masses.sum(0), masses.mT + least
        mean = (weights * means).sum(0).div_(mass.mT + least)
        squares = by_part.addcmul_((means - mean).square_(), weights).sum(0)
    return mass, mean, squares.addcmul_(mean, mean, value=-least * count).div_(mass.mT + least)


def _as_sums(
    program: Mean | Moments, inputs: Sequence[Tensor], results: Sequence[Tensor], grads: Sequence[Tensor]
) -> tuple[tuple[Output, ...], list[Tensor], list[Tensor]]:
    """Plain sums with the same derivative as this mean or these moments, their inputs and their gradients."""
    weights, deviation = program.weights, VOTES - given(len(inputs), "bje")
    if isinstance(program, Mean):
        (mass, mean), (grad_mass, grad_mean) = results, grads
        centred = Output(weights, "bj"), Output(weights * deviation, "bje")
        return centred, [*inputs, mean], [grad_mass, grad_mean / mass.mT]
    (mass, mean, variance), (grad_mass, grad_mean, grad_variance) = results, grads
    scale = (mass.mT + program.least).reciprocal_()
    by_squares = grad_variance * scale
    by_sum = grad_mean.addcmul(by_squares, mean, value=-2 * program.least).mul_(scale)
    by_mass = grad_mass - (by_sum * mean).addcmul_(by_squares, variance).sum(2).unsqueeze(1)
    sums = Output(weights, "bj"), Output(weights * VOTES, "bje"), Output(weights * deviation * deviation, "bje")
    return sums, [*inputs, mean], [by_mass, by_sum, by_squares]
