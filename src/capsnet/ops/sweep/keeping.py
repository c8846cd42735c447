"""Formulas whose values are kept. The first sweep that needs one stores it on its way, and later sweeps read it."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from capsnet.ops.sweep.formula import (
    Formula,
    Mean,
    Moments,
    Output,
    Program,
    apply,
    constant,
    formulas_of,
    given_like,
    replaced,
)
from capsnet.ops.sweep.function import Sweeps


class KeepingSweeps(Sweeps):
    """Sweeps whose formulas may have parts that `keep` has marked."""

    def __init__(self, u: Tensor, weight: Tensor, backend: str) -> None:
        super().__init__(u, weight, backend)
        self._marks, self._kept = 0, dict[int, Tensor]()

    def keep(self, formula: Formula) -> Formula:
        self._marks += 1
        return apply("keep", formula, constant(self._marks))

    def __call__(self, program: Program, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not self._marks:
            return super().__call__(program, inputs)
        plan = _plan(program, len(inputs), tuple(self._kept), tuple(min(size, 2) for size in self.shape))
        operands = [*inputs, *(self._kept[mark] for mark in plan.read)]
        # Under no_grad, later sweeps would lose a stored value's gradient.
        if not plan.stored or (self.is_recorded and not torch.is_grad_enabled()):
            return super().__call__(plan.program, operands)
        if isinstance(plan.program, Mean | Moments):  # these have no room for further results
            self._kept.update(zip(plan.marks, super().__call__(plan.stored, operands), strict=True))
            return self(program, inputs)
        results = super().__call__(plan.program + plan.stored, operands)
        self._kept.update(zip(plan.marks, results[len(plan.program) :], strict=True))
        return results[: len(plan.program)]


class _Plan(NamedTuple):
    program: Program  # without marks
    read: tuple[int, ...]  # the marks whose values are its further inputs
    marks: tuple[int, ...]  # those whose values it works out
    stored: tuple[Output, ...]  # and the outputs that would store them


@cache
def _plan(program: Program, inputs: int, kept: tuple[int, ...], shape: tuple[int, ...]) -> _Plan:
    plain, read, stored = dict[Formula, Formula](), list[int](), dict[int, Output]()
    for x in (x for x in formulas_of(program) if x.operation == "keep"):
        if (mark := int(x.operands[1].number)) in kept:
            plain[x] = given_like(inputs + len(read), shape)
            read.append(mark)
        else:
            plain[x] = replaced(x.operands[0], plain)
            stored[mark] = Output(plain[x], "bij")
    if isinstance(program, Mean | Moments):
        program = program._replace(weights=replaced(program.weights, plain))
    else:
        program = tuple(output._replace(formula=replaced(output.formula, plain)) for output in program)
    return _Plan(program, tuple(read), tuple(stored), tuple(stored.values()))
