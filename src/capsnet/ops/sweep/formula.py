"""Formulas of the votes, their derivatives, and their reference in plain torch.

A formula has a value at each index of its axes: b the sample, i the child, j the parent and e a vote's component.
Tensors here are (B, J, E) if they have components, and else (B, I, J), with size 1 where they do not vary.
Equal formulas are one object, so they are quick to compare, and what two of them share is computed once.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

AXES = "bije"
REDUCED = {"sum_e": "e", "sum_j": "j", "max_j": "j"}


@dataclass(frozen=True, eq=False)
class Formula:
    operation: str
    operands: tuple["Formula", ...]
    axes: str
    number: float  # a constant's value, or the place of an input or an output in its list

    def __add__(self, other: "Formula") -> "Formula":
        return constant(2) * self if self is other else apply("add", self, other)

    def __sub__(self, other: "Formula") -> "Formula":
        return apply("subtract", self, other)

    def __neg__(self) -> "Formula":
        return constant(-1) * self

    def __mul__(self, other: "Formula") -> "Formula":
        """Factors that all of a vote's components share are multiplied first, so once and not E times."""
        if "e" in other.axes and "e" not in self.axes and _is_scaled(other):
            return (self * other.operands[0]) * other.operands[1]
        if "e" in self.axes and "e" not in other.axes:
            return other * self
        if "e" in self.axes and (_is_scaled(self) or _is_scaled(other)):
            scaled, rest = (self, other) if _is_scaled(self) else (other, self)
            return scaled.operands[0] * (scaled.operands[1] * rest)
        return apply("multiply", self, other)


class Output(NamedTuple):
    """A result of a sweep. If its axes lack i, the formula is summed over the children, or its maximum taken."""

    formula: Formula
    axes: str
    reduction: Literal["sum", "max"] = "sum"


class Moments(NamedTuple):
    """Three results: the votes' total weight (B, J), their weighted mean, and their variance about it (B, J, E).

    Both divide by the total weight plus `least`, so a parent with no weight has zeros.
    """

    weights: Formula
    least: float


class Mean(NamedTuple):
    """Two results: the votes' total weight (B, J), and their weighted mean (B, J, E).

    A weight's gradient is taken from its vote's distance to the mean. As the difference of two sums' gradients, it
    would be all rounding error where one long vote has all the weight.
    """

    weights: Formula


class Layer(NamedTuple):
    """What the votes come from."""

    u: Tensor  # (B, I, D). This and the weight lie in memory as the back end wants them
    weight: Tensor  # (T, J, E / repeats, D / repeats). Child i uses matrix i % T
    backend: str

    @property
    def repeats(self) -> int:
        """A child may be several vectors side by side, as a matrix pose is. The matrix then acts on each."""
        return self.u.shape[2] // self.weight.shape[3]


Program = tuple[Output, ...] | Moments | Mean

_made = cache(Formula)
VOTES = _made("votes", (), AXES, 0)


def given(place: int, axes: str) -> Formula:
    """The input tensor at this place."""
    return _made("input", (), axes, place)


def constant(number: float) -> Formula:
    return _made("constant", (), "", number)


def so_far(place: int, axes: str, after: Formula) -> Formula:
    """In a kernel, the sum in the output at this place before the present child's term. It is read after `after`."""
    return _made("so_far", (after,), axes, place)


@cache
def apply(operation: str, *operands: Formula) -> Formula:
    return _made(operation, operands, union(x.axes for x in operands).replace(REDUCED.get(operation, "-"), ""), 0)


def union(axes: Iterable[str]) -> str:
    every = "".join(axes)
    return "".join(axis for axis in AXES if axis in every)


def dims(axes: str) -> str:
    """The three axes of the tensor that holds a formula's values."""
    return "bje" if "e" in axes else "bij"


def shape_of(axes: str, lengths: Sequence[int]) -> tuple[int, ...]:
    """The shape of the tensor with these axes, given (B, I, J, E)."""
    return tuple(lengths[AXES.index(axis)] if axis in axes else 1 for axis in dims(axes))


@lru_cache(maxsize=1024)
def given_like(place: int, shape: tuple[int, ...]) -> Formula:
    """The input (B, I, J) at this place, along the axes that it has."""
    return given(place, "".join(axis for axis, size in zip("bij", shape, strict=True) if size > 1))


def _is_scaled(x: Formula) -> bool:
    return x.operation == "multiply" and "e" not in x.operands[0].axes


def softmax(logits: Formula, leaky: bool = False) -> Formula:
    """Over the parents and, if leaky, a further one whose logit is zero."""
    peak = apply("max_j", apply("detach", logits))
    peak = apply("maximum", peak, constant(0)) if leaky else peak
    odds = apply("exp", logits - peak)
    mass = apply("sum_j", odds) + apply("exp", -peak) if leaky else apply("sum_j", odds)
    return odds * apply("reciprocal", mass)


def in_order(roots: Iterable[Formula]) -> list[Formula]:
    """The roots and all their parts, each after its operands."""
    found: dict[Formula, None] = {}

    def visit(x: Formula) -> None:
        if x not in found:
            for operand in x.operands:
                visit(operand)
            found[x] = None

    for root in roots:
        visit(root)
    return list(found)


def formulas_of(program: Program) -> list[Formula]:
    """All that it is made of, each after its operands."""
    return in_order([program.weights] if isinstance(program, Mean | Moments) else [x.formula for x in program])


def replaced(root: Formula, replacements: dict[Formula, Formula]) -> Formula:
    new = dict(replacements)
    for x in in_order([root]):
        if x not in new:
            new[x] = apply(x.operation, *map(new.__getitem__, x.operands)) if x.operands else x
    return new[root]


@cache
def renumbered(root: Formula, places: tuple[int, ...]) -> Formula:
    """The same formula, with input k at places[k]."""
    inputs = (x for x in in_order([root]) if x.operation == "input")
    return replaced(root, {x: given(places[int(x.number)], x.axes) for x in inputs})


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "reciprocal": torch.reciprocal,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "maximum": lambda x, y: x.where(~(x < y) & ~y.isnan(), y),
    "at_least": lambda x, y: (~(x < y)).to(x.dtype),
    "detach": torch.detach,
}


def dense_votes(u: Tensor, weight: Tensor) -> Tensor:
    """Every child's vote for every parent, (B, I, J, E). Child i uses matrix i % T."""
    by_position = u.unflatten(1, (u.shape[1] // weight.shape[0], weight.shape[0]))
    return torch.einsum("bptd,tjed->bptje", by_position, weight).flatten(1, 2)


def evaluate(program: Program, votes: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The reference: the program's results, given every vote (B, I, J, E)."""

    def spanning(x: Tensor, axes: str) -> Tensor:
        return x.expand([full if axis in axes else -1 for axis, full in zip(AXES, votes.shape, strict=True)])

    values: dict[Formula, Any] = {VOTES: votes}
    for x in formulas_of(program):
        if x.operation in REDUCED:
            axis, reduce = REDUCED[x.operation], torch.amax if x.operation == "max_j" else torch.sum
            values[x] = reduce(spanning(values[x.operands[0]], axis), AXES.index(axis), keepdim=True)
        elif x.operands:
            values[x] = _ELEMENTWISE[x.operation](*[values[operand] for operand in x.operands])
        elif x.operation == "constant":
            values[x] = votes.new_full((1, 1, 1, 1), x.number)
        elif x is not VOTES:
            values[x] = inputs[int(x.number)].unsqueeze(_missing(x.axes))
    if isinstance(program, Mean | Moments):
        weights = spanning(values[program.weights], "bij")
        mass = weights.sum(1, keepdim=True)
        shares = weights / (mass if isinstance(program, Mean) else mass + program.least)
        mean = (shares * votes).sum(1, keepdim=True)
        if isinstance(program, Mean):
            return mass.squeeze(3), mean.squeeze(1)
        return mass.squeeze(3), mean.squeeze(1), (shares * (votes - mean).square()).sum(1)
    results = []
    for formula, axes, reduction in program:
        terms = spanning(values[formula], f"{axes}i")
        terms = terms if "i" in axes else (torch.amax if reduction == "max" else torch.sum)(terms, 1, True)
        results.append(terms.squeeze(_missing(axes)))
    return tuple(results)


def _missing(axes: str) -> int:
    return 1 if "e" in axes else 3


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
    """Its inputs are those of the sweep, then the gradients of the sweep's outputs, and then the results `read`."""

    places: tuple[int, ...]  # of the inputs that have a gradient
    outputs: tuple[Output, ...]  # their gradients, for each sample
    by_votes: Formula | None
    read: tuple[int, ...]  # the places of the sweep's results that save it working them out again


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
    roots = [grads[x] for x in (*inputs, VOTES) if x in grads]
    needed = in_order(roots)
    read = [
        k for k, (x, axes, _) in enumerate(outputs) if "i" in axes and axes == x.axes and x.operands and x in needed
    ]
    results = {outputs[k].formula: given(n, outputs[k].axes) for n, k in enumerate(read, len(wanted) + len(outputs))}
    by_inputs = tuple(Output(replaced(grads[x], results), union(["b", x.axes])) for x in inputs)
    by_votes = replaced(grads[VOTES], results) if VOTES in grads else None
    return Derivative(tuple(int(x.number) for x in inputs), by_inputs, by_votes, tuple(read))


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
