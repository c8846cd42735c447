"""Consistent dynamic routing (Mobiny and Nguyen 2018)."""

from collections.abc import Callable

from torch import Tensor

from capsnet import ops
from capsnet.errors import CapsnetError
from capsnet.ops import Votes
from capsnet.routing.dynamic import DynamicRouting
from capsnet.routing.rule import CHILD, LayerShape, Routed, Routing


class ConsistentRouting(Routing):
    """The children at one position share their couplings (Mobiny and Nguyen 2018), so there are fewer to find."""

    def __init__(
        self,
        *,
        iterations: int = 3,
        prior: bool = False,
        bias: bool = False,
        leaky: bool = False,
        squash: Callable[[Tensor], Tensor] = ops.squash,
    ) -> None:
        super().__init__(iterations=iterations)
        self.positions = DynamicRouting(iterations=iterations, prior=prior, bias=bias, leaky=leaky, squash=squash)

    def build(self, shape: LayerShape) -> None:
        if shape.per_position is None:
            raise CapsnetError("Consistent routing groups the children by position. Give the layer per_position.")
        self.types = types = shape.per_position
        positions = shape.in_capsules and shape.in_capsules // types
        wide = shape._replace(in_capsules=positions, in_dim=types * shape.in_dim, matrices=shape.matrices // types)
        self.positions.build(wide._replace(per_position=1))

    def route(self, votes: Votes) -> Routed:
        parents, couplings, _ = self.positions.route(self._summed(votes))
        shape = (votes.shape[0], votes.shape[1] // self.types, votes.shape[2])
        return Routed(parents, [one.expand(shape).repeat_interleave(self.types, CHILD) for one in couplings])

    def forward(self, votes: Votes) -> Tensor:
        return self.positions(self._summed(votes))

    def _summed(self, votes: Votes) -> Votes:
        """The sum of a position's votes is one wide child's vote, with the matrices side by side."""
        children = votes.children.unflatten(1, (-1, self.types)).flatten(2)
        weight = votes.weight.unflatten(0, (-1, self.types)).permute(0, 2, 3, 1, 4).flatten(3)
        return Votes(children, weight, shared=votes.shared, backend=votes.backend)
