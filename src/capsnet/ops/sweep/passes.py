"""A sweep's forward and backward pass, on either back end, with no autograd."""

from collections.abc import Sequence
from functools import cache, reduce
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsnet.ops.sweep.derivative import differentiate, split_factors
from capsnet.ops.sweep.formula import VOTES, Formula, Layer, Moments, Output, Program, given, renumbered
from capsnet.ops.sweep.schedule import as_outputs, joined_moments

MOST_KEPT = 2**22  # pairs of a child and a parent. Beyond it couplings are worked out again, so memory stays small


class Term(NamedTuple):
    """One sweep's part of the votes' gradient. The parts are added up, and then meet the matrices once."""

    formula: Formula
    inputs: list[Tensor]


@cache
def kernels(backend: str) -> Any:
    """The module `launch` of "cpu" or "triton". They load compilers, so they wait until they are needed."""
    return import_module(f"{__package__}.{backend}.launch")


def forward(layer: Layer, program: Program, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    outputs = as_outputs(program)
    partials = kernels(layer.backend).sweep(layer, outputs, inputs)
    if isinstance(program, Moments):
        return joined_moments(partials, program.least)
    return tuple([_joined(parts, output.reduction) for parts, output in zip(partials, outputs, strict=True)])


def _joined(parts: Sequence[Tensor], reduction: str) -> Tensor:
    """A card's many parts come as one tensor, and a CPU's few as a list."""
    if isinstance(parts, Tensor) and len(parts) > 1:
        return parts.amax(0) if reduction == "max" else parts.sum(0)
    return reduce(torch.maximum if reduction == "max" else torch.add, parts)


def backward(
    layer: Layer, outputs: tuple[Output, ...], inputs: Sequence[Tensor], grads: Sequence[Tensor], wanted: Sequence[bool]
) -> tuple[list[Tensor | None], list[Term]]:
    """The gradients of the inputs that are wanted, and the term for the votes if there is one."""
    places, by_inputs, by_votes = differentiate(outputs, tuple(wanted))
    operands, factors = [*inputs, *grads], tuple[Output, ...]()
    if by_votes and by_inputs and layer.u.shape[:2].numel() * layer.weight.shape[1] <= MOST_KEPT:
        by_votes, factors = split_factors(by_votes, len(operands))
    results = forward(layer, by_inputs + factors, operands) if by_inputs else ()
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


def moments_as_sums(
    program: Moments, inputs: Sequence[Tensor], results: Sequence[Tensor], grads: Sequence[Tensor]
) -> tuple[tuple[Output, ...], list[Tensor], list[Tensor]]:
    """Three plain sums with the same derivative as these moments, their inputs and their gradients."""
    (mass, mean, variance), (grad_mass, grad_mean, grad_variance) = results, grads
    scale = (mass.mT + program.least).reciprocal_()
    by_squares = grad_variance * scale
    by_sum = grad_mean.addcmul(by_squares, mean, value=-2 * program.least).mul_(scale)
    by_mass = grad_mass - (by_sum * mean).addcmul_(by_squares, variance).sum(2).unsqueeze(1)
    weights, deviation = program.weights, VOTES - given(len(inputs), "bje")
    sums = Output(weights, "bj"), Output(weights * VOTES, "bje"), Output(weights * deviation * deviation, "bje")
    return sums, [*inputs, mean], [by_mass, by_sum, by_squares]
