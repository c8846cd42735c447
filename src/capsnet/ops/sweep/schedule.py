"""The order in which a kernel evaluates formulas for one child.

A reduction over the parents ends a stage, since its result is known only after the last parent. Within a stage, a sum
over a vote's components likewise ends a phase. Everything is computed as early as it can be.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from capsnet.ops.sweep.formula import (
    REDUCED,
    VOTES,
    Formula,
    Moments,
    Output,
    Program,
    apply,
    constant,
    in_order,
    so_far,
)


class Time(NamedTuple):
    stage: int
    phase: int


class Schedule:
    def __init__(self, roots: Sequence[Formula]) -> None:
        self.roots, self.formulas = roots, in_order(roots)
        self.times: dict[Formula, Time] = {}  # when each is computed; for a reduction, when its terms are added up
        for x in self.formulas:
            self.times[x] = max(map(self.ready, x.operands), default=Time(0, 0))
        self.stages = 1 + max(self.ready(x).stage for x in roots)

    def ready(self, x: Formula) -> Time:
        """When its value can first be used."""
        stage, phase = self.times[x]
        axis = REDUCED.get(x.operation)
        return Time(stage + 1, 0) if axis == "j" else Time(stage, phase + (axis == "e"))


def as_outputs(program: Program) -> tuple[Output, ...]:
    """Moments become Welford's running sums, which lose no digits however tight the votes are.

    They run as if the first vote were zero, with the weight `least`. `joined_moments` finishes them.
    """
    if not isinstance(program, Moments):
        return program
    mass = so_far(0, "bij", program.weights) + constant(program.least)
    share = program.weights * apply("reciprocal", mass + program.weights)
    deviation = VOTES - so_far(1, "bije", share)
    squares = mass * share * deviation * deviation
    return Output(program.weights, "bj"), Output(share * deviation, "bje"), Output(squares, "bje")


def joined_moments(parts: Sequence[Sequence[Tensor]], least: float) -> tuple[Tensor, ...]:
    """The mass, the mean and the variance, given each of the three running sums in several parts."""
    mass, mean, squares = (x[0] for x in parts)
    if (count := len(parts[0])) > 1:
        masses, means, by_part = (x if isinstance(x, Tensor) else torch.stack(list(x)) for x in parts)
        mass, weights = masses.sum(0), masses.mT + least
        mean = (weights * means).sum(0).div_(mass.mT + least)
        squares = by_part.addcmul_((means - mean).square_(), weights).sum(0)
    return mass, mean, squares.addcmul_(mean, mean, value=-least * count).div_(mass.mT + least)
