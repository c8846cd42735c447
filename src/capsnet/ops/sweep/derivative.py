"""Reverse-mode differentiation of formulas. The gradient of a sweep is another sweep."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from capsnet.ops.sweep.formula import VOTES, Formula, Output, apply, constant, given, in_order, replaced, union

# For each operation: from the result's gradient, the result and the operands, the gradient of each operand.
_RULES: dict[str, Callable[..., tuple[Formula, ...]]] = {
    "add": lambda grad, *_: (grad, grad),
    "subtract": lambda grad, *_: (grad, -grad),
    "multiply": lambda grad, _, x, y: (grad * y, grad * x),
    "reciprocal": lambda grad, result, _: (-(grad * result * result),),
    "sqrt": lambda grad, result, _: (constant(0.5) * grad * apply("reciprocal", result),),
    "exp": lambda grad, result, _: (grad * result,),
    "maximum": lambda grad, _, x, y: (first := grad * apply("at_least", x, y), grad - first),
    "sum_e": lambda grad, *_: (grad,),
    "sum_j": lambda grad, *_: (grad,),
}


class Derivative(NamedTuple):
    """Its inputs are those of the sweep, followed by the gradients of the sweep's outputs."""

    places: tuple[int, ...]  # of the inputs that have a gradient
    outputs: tuple[Output, ...]  # their gradients, for each sample
    by_votes: Formula | None


@cache
def differentiate(outputs: tuple[Output, ...], wanted: tuple[bool, ...]) -> Derivative:
    """The gradients of the votes, and of the inputs that are wanted."""
    formulas = in_order(output.formula for output in outputs)
    varying = {VOTES}
    for x in formulas:
        is_wanted = x.operation == "input" and wanted[int(x.number)]
        if is_wanted or (x.operation in _RULES and varying.intersection(x.operands)):
            varying.add(x)
    grads: dict[Formula, Formula] = {}

    def add(x: Formula, grad: Formula, axes: str) -> None:
        """`axes` are those along which x was used."""
        if x in varying:
            for axis in "ej":
                grad = apply(f"sum_{axis}", grad) if axis in axes and axis not in x.axes else grad
            grads[x] = grads[x] + grad if x in grads else grad

    for place, output in enumerate(outputs, len(wanted)):
        add(output.formula, given(place, output.axes), output.axes)
    for x in reversed(formulas):
        if x in grads and x.operands:
            axes = union([x.axes, x.operation[-1] if x.operation.startswith("sum_") else ""])
            for operand, grad in zip(x.operands, _RULES[x.operation](grads[x], x, *x.operands), strict=True):
                add(operand, grad, axes)
    inputs = [x for x in grads if x.operation == "input"]
    by_inputs = tuple(Output(grads[x], union(["b", x.axes])) for x in inputs)
    return Derivative(tuple(int(x.number) for x in inputs), by_inputs, grads.get(VOTES))


@cache
def split_factors(by_votes: Formula, inputs: int) -> tuple[Formula, tuple[Output, ...]]:
    """Cut a gradient of the votes at its factors, such as couplings, that are dear to work out again.

    Gives the same formula reading them as further inputs, and the outputs that compute them.
    """
    factors: dict[Formula, None] = {}

    def visit(x: Formula) -> None:
        if "e" in x.axes:
            for operand in x.operands:
                visit(operand)
        elif VOTES in in_order([x]):
            factors[x] = None

    visit(by_votes)
    read = {x: given(place, x.axes) for place, x in enumerate(factors, inputs)}
    return replaced(by_votes, read), tuple(Output(x, x.axes) for x in factors)
