"""Numbers for each sample, child and parent that are not stored: logits and couplings inside a fused pass."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.ops.checks import broadcastable
from capsnet.ops.sweep.formula import Formula, Output, apply, constant, given, given_like, renumbered, softmax
from capsnet.ops.sweep.function import Sweeps

Inputs = tuple[Tensor, ...]
Operand = Any  # a Pairwise, a tensor that broadcasts to (B, I, J), or a number


class Pairwise:
    """Stands in for a tensor (B, I, J) or (B, I, 1). It records arithmetic, which runs when the children are summed."""

    def __init__(self, sweeps: Sweeps, formula: Formula, inputs: Inputs) -> None:
        if not torch.is_grad_enabled():  # which may have ended by the time that the formula runs
            formula = apply("detach", formula) if sweeps.is_recorded else formula
            inputs = inputs if sweeps.is_recorded else tuple(x.detach() if x.requires_grad else x for x in inputs)
        self.sweeps, self.formula, self.inputs = sweeps, formula, inputs

    @classmethod
    def of(cls, sweeps: Sweeps, value: Operand) -> "Pairwise":
        if isinstance(value, Pairwise):
            return value if value.sweeps is sweeps else cls.of(sweeps, value.stored())  # it is of other votes
        like = sweeps.weight
        if isinstance(
            value, (int, float)
        ):  # an input too, so that one which changes between steps compiles nothing new
            return cls(sweeps, given(0, ""), (_number(value, like.dtype, like.device),))
        tensor = broadcastable("logits and couplings", value, "B, I, J", sweeps.shape, like.dtype)
        if 0 in tensor.stride() and not tensor.requires_grad:  # it was expanded, and need not be read in full
            tensor = tensor[tuple(slice(1 if step == 0 else None) for step in tensor.stride())]
        return cls(
            sweeps, given_like(0, tensor.shape), (tensor if tensor.device == like.device else tensor.to(like.device),)
        )

    def joined(self, other: Operand) -> tuple[Formula, Formula, Inputs]:
        """Both formulas, over one list of inputs."""
        other = Pairwise.of(self.sweeps, other)
        inputs = {id(x): x for x in (*self.inputs, *other.inputs)}
        places = tuple([*inputs].index(id(x)) for x in other.inputs)
        return self.formula, renumbered(other.formula, places), tuple(inputs.values())

    def _binary(self, other: Operand, function: Callable[[Formula, Formula], Formula]) -> "Pairwise":
        *formulas, inputs = self.joined(other)
        return Pairwise(self.sweeps, function(*formulas), inputs)

    def _unary(self, function: Callable[[Formula], Formula]) -> "Pairwise":
        return Pairwise(self.sweeps, function(self.formula), self.inputs)

    def __add__(self, other: Operand) -> "Pairwise":
        return self._binary(other, Formula.__add__)

    def __sub__(self, other: Operand) -> "Pairwise":
        return self._binary(other, Formula.__sub__)

    def __rsub__(self, other: Operand) -> "Pairwise":
        return self._binary(other, lambda x, y: y - x)

    def __mul__(self, other: Operand) -> "Pairwise":
        return self._binary(other, Formula.__mul__)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Operand) -> "Pairwise":
        return self * (1 / other)

    def __rtruediv__(self, other: Operand) -> "Pairwise":
        return self._binary(other, lambda x, y: y * apply("reciprocal", x))

    def __neg__(self) -> "Pairwise":
        return self._unary(Formula.__neg__)

    def __ge__(self, other: Operand) -> "Pairwise":
        return self._binary(other, lambda x, y: apply("at_least", x, y))

    def square(self) -> "Pairwise":
        return self * self

    def sqrt(self) -> "Pairwise":
        return self._unary(lambda x: apply("sqrt", x))

    def rsqrt(self) -> "Pairwise":
        return self._unary(lambda x: apply("reciprocal", apply("sqrt", x)))

    def exp(self) -> "Pairwise":
        return self._unary(lambda x: apply("exp", x))

    def relu(self) -> "Pairwise":
        return self._unary(lambda x: apply("maximum", constant(0), x))

    def detach(self) -> "Pairwise":
        return self._unary(lambda x: apply("detach", x))

    def clamp(self, min: Operand = None, max: Operand = None) -> "Pairwise":
        raised = self if min is None else self._binary(min, lambda x, y: apply("maximum", x, y))
        return raised if max is None else raised._binary(max, lambda x, y: -apply("maximum", -x, -y))

    def stored(self) -> Tensor:
        """The numbers themselves, (B, I, J), with any strides."""
        return self.sweeps((Output(self.formula, "bij"),), self.inputs)[0]

    def softmax(self, dim: int) -> "Pairwise":
        return self._unary(softmax) if _axis(dim) == "j" else ChildSoftmax(self)

    def logsumexp(self, dim: int, keepdim: bool = False) -> Tensor:
        """Over the parents, as a tensor."""
        if _axis(dim) != "j":
            raise CapsnetError("A fused pass takes logsumexp over the parents only.")
        peak = apply("detach", apply("max_j", self.formula))
        outputs = Output(peak, "bi"), Output(apply("sum_j", apply("exp", self.formula - peak)), "bi")
        peaks, masses = self.sweeps(outputs, self.inputs)
        return peaks + masses.log() if keepdim else (peaks + masses.log()).squeeze(2)

    def sum(self, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
        """A tensor. This takes a sweep of its own."""
        summed = {_axis(one) for one in (dim if isinstance(dim, tuple) else (dim,))}
        formula = apply("sum_j", self.formula) if "j" in summed else self.formula
        axes = "".join(axis for axis in "bij" if axis not in summed)
        sums = self.sweeps((Output(formula, axes),), self.inputs)[0]
        return sums if keepdim else sums.squeeze(dim)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"A fused pass has no {name} for logits and couplings. Set `fuses_passes = False`.")


class ChildSoftmax(Pairwise):
    """The softmax over the children. A weighted sum finds its denominator on the way, and so needs only `odds`."""

    def __init__(self, logits: Pairwise) -> None:
        self.sweeps = logits.sweeps
        with torch.no_grad():
            peaks = logits.sweeps((Output(logits.formula, "bj", "max"),), logits.inputs)[0]
        self.odds = (logits - peaks).exp()

    @cached_property
    def _whole(self) -> Pairwise:
        return self.odds / self.odds.sum(1, keepdim=True)

    formula = property(lambda self: self._whole.formula)
    inputs = property(lambda self: self._whole.inputs)


def _axis(dim: int) -> str:
    if dim not in (1, 2, -2, -1):
        raise CapsnetError(f"A fused pass reduces over the children (−2) or the parents (−1), and not over axis {dim}.")
    return "bij"[dim]


@lru_cache(maxsize=256)
def _number(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor could not be saved by later calls
        return torch.full((1, 1, 1), value, dtype=dtype, device=device)
