"""The sums of `Votes` as sweeps, the stand-ins that record a rule's arithmetic for them, and when they are used."""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.ops.checks import broadcastable
from capsnet.ops.internals import is_forward_mode
from capsnet.ops.operators import (
    cannot_serve,
    is_eager,
    why_no_cpu_kernels,
    why_no_triton,
)
from capsnet.ops.sweep.formula import (
    VOTES,
    Formula,
    Layer,
    Mean,
    Moments,
    Output,
    apply,
    constant,
    given,
    given_like,
    renumbered,
    softmax,
)
from capsnet.ops.sweep.function import MOST_KEPT, kernels
from capsnet.ops.sweep.keeping import KeepingSweeps

Inputs = tuple[Tensor, ...]
Operand = Any  # a Pairwise, a tensor that broadcasts to (B, I, J), or a number
_FEWEST_VOTES = 2**17  # below it, kernels would not repay the second that compiling them takes
_WIDE = 64  # multiply-adds for each vote, counting what empty lanes waste. Beyond it, small votes are better stored


class Pairwise:
    """Stands in for a tensor (B, I, J) or (B, I, 1). It records arithmetic, which runs when the children are summed."""

    def __init__(self, sweeps: KeepingSweeps, formula: Formula, inputs: Inputs) -> None:
        if not torch.is_grad_enabled():  # which may have ended by the time that the formula runs
            formula = apply("detach", formula) if sweeps.is_recorded else formula
            inputs = inputs if sweeps.is_recorded else tuple(x.detach() if x.requires_grad else x for x in inputs)
        self.sweeps, self.formula, self.inputs = sweeps, formula, inputs

    @classmethod
    def of(cls, sweeps: KeepingSweeps, value: Operand) -> "Pairwise":
        if isinstance(value, Pairwise):
            return value if value.sweeps is sweeps else cls.of(sweeps, value.stored())  # it is of other votes
        like = sweeps.weight
        if isinstance(value, int | float):  # an input too, so that one which changes compiles nothing new
            return cls(sweeps, given(0, ""), (_number(value, like.dtype, like.device),))
        tensor = broadcastable("logits and couplings", value, "B, I, J", sweeps.shape, like.dtype)
        if 0 in tensor.stride() and not tensor.requires_grad:  # it was expanded, and need not be read in full
            tensor = tensor[tuple(slice(1 if step == 0 else None) for step in tensor.stride())]
        return cls(sweeps, given_like(0, tensor.shape), (sweeps.laid_out(tensor.to(like.device)),))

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

    def kept(self) -> "Pairwise":
        """The same, which the next sweep that needs it stores for the later ones."""
        return self._unary(self.sweeps.keep)

    def softmax(self, dim: int, leaky: bool = False) -> "Pairwise":
        return self._unary(lambda x: softmax(x, leaky)) if _axis(dim) == "j" else ChildSoftmax(self)

    def logsumexp(self, dim: int, keepdim: bool = False) -> Tensor:
        """Over the parents, as a tensor."""
        if _axis(dim) != "j":
            raise CapsnetError("A fused iteration takes logsumexp over the parents only.")
        peaks, masses = peaks_and_masses(self)
        return peaks + masses.log() if keepdim else (peaks + masses.log()).squeeze(2)

    def sum(self, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
        """A tensor. This takes a sweep of its own."""
        summed = {_axis(one) for one in (dim if isinstance(dim, tuple) else (dim,))}
        formula = apply("sum_j", self.formula) if "j" in summed else self.formula
        axes = "".join(axis for axis in "bij" if axis not in summed)
        sums = self.sweeps((Output(formula, axes),), self.inputs)[0]
        return sums if keepdim else sums.squeeze(dim)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"A fused iteration has no {name} for logits and couplings. Set `fuses_passes = False`.")


def reused(value: Operand) -> Any:
    """For what several sweeps need. A CPU stores it if it is small, which is quicker than its roots and divisions."""
    if not isinstance(value, Pairwise) or not value.sweeps.weight.is_cpu or math.prod(value.sweeps.shape) > MOST_KEPT:
        return value
    return value.kept()


def peaks_and_masses(logits: Operand) -> tuple[Tensor, ...]:
    """Each child's highest logit, detached, and Σ_j exp(logit − peak). Both are (B, I, 1)."""
    if isinstance(logits, Tensor):
        peaks = logits.detach().amax(-1, keepdim=True)
        return peaks, (logits - peaks).exp().sum(-1, keepdim=True)
    peak = apply("detach", apply("max_j", logits.formula))
    masses = apply("sum_j", apply("exp", logits.formula - peak))
    peaks, masses = logits.sweeps((Output(peak, "bi"), Output(masses, "bi")), logits.inputs)
    return peaks.detach(), masses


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
        raise CapsnetError(f"A fused iteration reduces over children (−2) or parents (−1), and not over axis {dim}.")
    return "bij"[dim]


@lru_cache(maxsize=256)
def _number(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor could not be saved by later calls
        return torch.full((1, 1, 1), value, dtype=dtype, device=device)


def votes_are_small(u: Tensor, weight: Tensor, times: int = 2) -> bool:
    """Whether the votes take at most `times` the room of the children and the weight together."""
    return u.shape[0] * u.shape[1] * weight.shape[1] * weight.shape[2] <= times * (u.numel() + weight.numel())


def sweep_backend(u: Tensor, weight: Tensor, name: str) -> str | None:
    """The back end whose sweeps serve this layer, if one does. It depends on shapes, dtypes and devices alone."""
    if name in ("reference", "factored") or not is_eager(u, weight) or is_forward_mode() or not u.numel():
        return None
    if name != "auto":
        if reason := _why_no_sweeps(Layer(u, weight, name)):
            raise cannot_serve(name, reason)
        return name
    layer = Layer(u, weight, "triton" if u.is_cuda else "cpu")
    (batch, children, _), (_, parents, rows, columns) = u.shape, weight.shape
    if batch * children * parents * rows * layer.repeats < _FEWEST_VOTES or _why_no_sweeps(layer):
        return None
    if layer.backend == "triton":
        return "triton" if kernels("triton").is_verified(layer) else None
    is_wide = columns * max(batch, 16) > _WIDE * batch
    return None if is_wide and votes_are_small(u, weight) else "cpu"


def _why_no_sweeps(layer: Layer) -> str | None:
    if layer.backend == "triton":
        return why_no_triton(layer.u, layer.u.dtype) or kernels("triton").why_too_large(layer)
    if layer.u.dtype not in (torch.float32, torch.float64):
        return f"it needs float32 or float64, and these tensors are {layer.u.dtype}"
    return why_no_cpu_kernels(layer.u)


class FusedSums:
    """Tensors for each parent are (B, J, E). Those that it returns may have any strides."""

    def __init__(self, u: Tensor, weight: Tensor, backend: str) -> None:
        self.sweeps = KeepingSweeps(u, weight, backend)

    def agreement(self, parents: Tensor) -> Pairwise:
        return Pairwise(self.sweeps, apply("sum_e", VOTES * given(0, "bje")), (parents,))

    def squared_distances(self, centres: Tensor, factors: Tensor | None) -> Pairwise:
        distance = VOTES - given(0, "bje")
        if factors is None:
            return Pairwise(self.sweeps, apply("sum_e", distance * distance), (centres,))
        terms = given(1, "bje") * (distance * distance)
        return Pairwise(self.sweeps, apply("sum_e", terms), (centres, factors))

    def weighted_sum(self, couplings: Operand) -> Tensor:
        if isinstance(couplings, ChildSoftmax):
            odds = Pairwise.of(self.sweeps, couplings.odds)
            return self.sweeps(Mean(odds.formula), odds.inputs)[1]
        couplings = Pairwise.of(self.sweeps, couplings)
        return self.sweeps((Output(couplings.formula * VOTES, "bje"),), couplings.inputs)[0]

    def sum_and_count(self, couplings: Operand, counts: Operand) -> tuple[Tensor, Tensor]:
        weights, counted, inputs = Pairwise.of(self.sweeps, couplings).joined(counts)
        sums, count = self.sweeps((Output(weights * VOTES, "bje"), Output(counted, "bj")), inputs)
        return sums, count.squeeze(1)

    def spread(self, centres: Tensor, couplings: Operand) -> Tensor:
        couplings = Pairwise.of(self.sweeps, couplings)
        distance = VOTES - given(len(couplings.inputs), "bje")
        outputs = (Output(couplings.formula * distance * distance, "bje"),)
        return self.sweeps(outputs, (*couplings.inputs, centres))[0]

    def moments(self, weights: Operand, least: float) -> tuple[Tensor, Tensor, Tensor]:
        weights = Pairwise.of(self.sweeps, weights)
        mass, mean, variance = self.sweeps(Moments(weights.formula, least), weights.inputs)
        return mass.squeeze(1), mean, variance
