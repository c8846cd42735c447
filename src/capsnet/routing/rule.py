"""The interface that every routing rule has."""

from typing import NamedTuple

import torch
from torch import Tensor

from capsnet.ops import Votes


class LayerShape(NamedTuple):
    """The sizes of the layer that a rule serves."""

    in_capsules: int | None  # I; None where the number of children may change from call to call
    in_dim: int  # D
    out_capsules: int  # J
    out_dim: int  # E
    per_position: int | None  # the children at each position, where they lie on a grid


class Routed(NamedTuple):
    """What a rule found."""

    parents: Tensor  # (B, J, E): a parent's length is its activation, under every rule
    couplings: list[Tensor]  # for each pass, a tensor that broadcasts to (B, I, J)
    poses: Tensor | None = None  # the raw poses, from a rule that keeps the activation apart


class Routing(torch.nn.Module):
    """A routing rule. A subclass defines `route`, and `build` if it has parameters.

    Its constructor takes keyword arguments. `CapsuleLinear` hands on those of its own options that were set, and
    refuses one that the rule does not name. The first line of its docstring is what `capsnet models` prints.
    """

    iterations: int = 1

    def build(self, shape: LayerShape) -> None:
        """Create parameters, or refuse the layer with a `CapsnetError`. The layer calls this once."""

    def route(self, votes: Votes) -> Routed:
        """Route the votes. A rule that calls only `votes.weighted_sum` and `votes.agreement` never stores them."""
        raise NotImplementedError(f"{type(self).__name__} must define route(votes).")

    def forward(self, votes: Votes) -> Tensor:
        """The parents alone. A rule that has a fused kernel calls it here."""
        return self.route(votes).parents
