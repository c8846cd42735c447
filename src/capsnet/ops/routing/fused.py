"""The sums of `Votes` as sweeps, and the choice of when to use them."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from capsnet.ops.operators import PLAIN_TYPES, is_transformed, why_no_cpu_kernels, why_no_triton
from capsnet.ops.routing.pairwise import ChildSoftmax, Operand, Pairwise
from capsnet.ops.routing.reference import votes_are_small
from capsnet.ops.sweep import selfcheck
from capsnet.ops.sweep.formula import VOTES, Moments, Output, apply, given
from capsnet.ops.sweep.function import Sweeps
from capsnet.ops.sweep.triton.tiling import Tile

_FEWEST_VOTES = 2**17  # below it, kernels would not repay the second that compiling them takes
_MOST_NUMBERS = 2**30  # in a tensor on a card, where offsets have 32 bits
_WIDE = 64  # multiply-adds for each vote, counting what empty lanes waste. Beyond it, small votes are better stored


def sweep_backend(u: Tensor, weight: Tensor) -> str | None:
    """The back end whose sweeps suit this layer, if one does. It depends on shapes, dtypes and devices alone."""
    if torch.compiler.is_compiling() or is_transformed() or forward_ad._current_level >= 0:
        return None
    (batch, children, in_dim), (_, parents, rows, columns) = u.shape, weight.shape
    is_plain = type(u) in PLAIN_TYPES and type(weight) in PLAIN_TYPES
    if not is_plain or batch * children * parents * rows * in_dim // columns < _FEWEST_VOTES:
        return None
    if u.is_cuda:
        tile = Tile(parents, rows, columns, in_dim // columns)
        largest = max(u.numel(), batch * children * parents, children * parents * rows * columns)
        can_serve = u.dtype == torch.float32 and tile.fits and largest < _MOST_NUMBERS and not why_no_triton(u, u.dtype)
        return "triton" if can_serve and selfcheck.passes(u, weight, tile) else None
    if why_no_cpu_kernels(u) or u.dtype not in (torch.float32, torch.float64):
        return None
    is_wide = columns * max(batch, 16) > _WIDE * batch
    return None if is_wide and votes_are_small(u, weight) else "cpu"


class FusedSums:
    """Tensors for each parent are (B, J, E). Those that it returns may have any strides."""

    def __init__(self, u: Tensor, weight: Tensor, backend: str) -> None:
        self.sweeps = Sweeps(u, weight, backend)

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
            sums, mass = self.sum_and_count(couplings.odds, couplings.odds)
            return sums / mass.unsqueeze(-1)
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
