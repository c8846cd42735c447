"""The votes of a layer, as an object that need not store them."""

import copy
from typing import Any, Self, cast

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.ops.checks import broadcastable, check_backend, check_votes, without_autocast
from capsnet.ops.operators import is_exporting
from capsnet.ops.routing.contraction import COUPLINGS, PARENTS, DistanceSum, contract
from capsnet.ops.routing.fused import FusedSums, Pairwise, sweep_backend, votes_are_small
from capsnet.ops.sweep.formula import dense_votes
from capsnet.ops.transposed import contiguous


class Votes:
    """The votes û[b, i, j] = weight[i, j] @ children[b, i], which every routing rule receives.

    The sums over them have derivatives of every order. They store the votes only if these are small beside
    the children and the weight, as with few samples or wide children. Make a new object for each forward call.

    Args:
        children: (B, I, D). The attribute holds zeros in place of absent children.
        weight: (I, J, E, D), or (T, J, E, D) if `shared`.
        mask: (B, I), True or 1 where a child is present. An absent child's votes are zero, whatever it holds.
        shared: Child i uses matrix i % T: children are ordered by position, then type.
        per_position: The number of children at each position, for rules that group them.
        backend: "reference" always forms the votes, and "factored" never. "cpu" and "triton" insist on kernels.
    """

    def __init__(
        self,
        children: Tensor,
        weight: Tensor,
        *,
        mask: Tensor | None = None,
        shared: bool = False,
        per_position: int | None = None,
        backend: str = "auto",
    ) -> None:
        check_votes(children, weight, mask, shared)
        check_backend(backend)
        if per_position is not None and (per_position < 1 or children.shape[1] % per_position):
            raise CapsnetError(
                f"per_position must divide the number of children, {children.shape[1]}, and is {per_position}."
            )
        mask = None if mask is None else mask.bool()
        self.children = children if mask is None else children.where(mask.unsqueeze(-1), 0)
        self.weight = weight
        self.mask = mask
        self.shared = shared
        self.per_position = per_position
        self.backend = backend
        self._dtype = torch.promote_types(children.dtype, weight.dtype)  # they differ under autocast
        self._parents_shape = children.shape[0], *weight.shape[1:3]
        self._block: Tensor | None = None  # the one on each matrix's diagonal, if they are all the same
        self._is_fused = False
        self._stored: dict[bool, Tensor] = {}  # these two by whether gradients are recorded
        self._kernels: dict[bool, FusedSums | None] = {}

    @classmethod
    def of_matrix_poses(cls, children: Tensor, weight: Tensor, **options: Any) -> Self:
        """For children that are flattened square poses, and a weight (I, J, n, n). A vote is pose @ weight[i, j]."""
        votes = cls(children, acting_on_rows(weight), **options)
        votes._block = weight.mT
        return votes

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(B, I, J, E)."""
        return self.children.shape[0], self.children.shape[1], self.weight.shape[1], self.weight.shape[2]

    def dense(self) -> Tensor:
        """Every vote, (B, I, J, E)."""
        return dense_votes(*self._operands())

    def fused(self) -> Self:
        """The same votes, for a rule whose whole iteration is to be one kernel.

        Where kernels serve the layer, `agreement` and `squared_distances` then store nothing. They return a stand-in
        that records the rule's arithmetic, and the sums over the children run it.
        """
        if torch.compiler.is_compiling():  # no kernel is traced, and torch 2.11 could not trace the copy
            return self
        votes = copy.copy(self)
        votes._is_fused = True
        return votes

    def of(self, children: Tensor) -> Self:
        """The votes of other children in the same places, in float32 or wider, as a rule that squares them needs."""
        votes = copy.copy(self)
        votes._dtype = torch.promote_types(self._dtype, torch.float32)
        votes.children, votes.weight = children.to(votes._dtype), self.weight.to(votes._dtype)
        votes._stored, votes._kernels = {}, {}
        return votes

    def weighted_sum(self, couplings: Tensor) -> Tensor:
        """Σ_i couplings[b, i, j] · û[b, i, j], as (B, J, E), for couplings that broadcast to (B, I, J)."""
        couplings = self._by_pair("couplings", couplings)
        if sums := self._linear_sums():
            return self._result(sums.weighted_sum(couplings))
        if self.backend == "reference" or is_exporting():
            return (couplings.unsqueeze(-1) * self.dense()).sum(1)
        if self._is_stored:
            with without_autocast(self.weight.device):
                return (couplings.expand(self.shape[:3]).mT.unsqueeze(2) @ self._stored_votes()).squeeze(2)
        children, weight = self._operands()
        children = self._by_position(children)
        if couplings.shape[0] == 1 and (couplings.shape[1] == 1 or children.shape[1] == 1):
            # The couplings fold into the matrices, which leaves one matrix product.
            folded = (weight * couplings[0, :, :, None, None]).permute(1, 2, 0, 3).flatten(2).flatten(0, 1)
            with without_autocast(weight.device):
                return (children.sum(1).flatten(1) @ folded.T).unflatten(1, weight.shape[1:3])
        return contract(PARENTS, children, weight, self._by_position(couplings.expand(self.shape[:3])))

    def agreement(self, parents: Tensor) -> Tensor:
        """û[b, i, j] · parents[b, j], as (B, I, J), for parents (B, J, E)."""
        parents = self._by_parent("parents", parents)
        if sums := self._linear_sums():
            return self._result(sums.agreement(parents))
        if self.backend == "reference" or is_exporting():
            return (self.dense() * parents.unsqueeze(1)).sum(-1)
        if self._is_stored:
            with without_autocast(self.weight.device):
                return (self._stored_votes() @ parents.unsqueeze(3)).squeeze(3).mT.contiguous()
        children, weight = self._operands()
        return contract(COUPLINGS, self._by_position(children), weight, parents).flatten(1, 2)

    def squared_distances(self, centres: Tensor, factors: Tensor | None = None) -> Tensor:
        """Σ_e factors[b, j, e] · (û[b, i, j, e] − centres[b, j, e])², as (B, I, J). The factors are 1 by default."""
        centres = self._by_parent("centres", centres)
        factors = None if factors is None else self._by_parent("factors", factors)
        if sums := self._sums():
            return self._result(sums.squared_distances(centres, factors))
        factors = torch.ones_like(centres) if factors is None else factors
        return self._sum_distances(DistanceSum(by_child=True), centres, factors)

    def spread(self, centres: Tensor, couplings: Tensor) -> Tensor:
        """Σ_i couplings[b, i, j] · (û[b, i, j, e] − centres[b, j, e])², as (B, J, E)."""
        centres, couplings = self._by_parent("centres", centres), self._by_pair("couplings", couplings)
        if sums := self._sums():
            return self._result(sums.spread(centres, couplings))
        return self._sum_distances(DistanceSum(by_child=False), centres, couplings.expand(self.shape[:3]))

    def sum_and_count(self, couplings: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """`weighted_sum(couplings)`, and Σ_i counts[b, i, j] as (B, J). One sweep over the children gives both."""
        couplings, counts = self._by_pair("couplings", couplings), self._by_pair("counts", counts)
        if self._is_fused and (sums := self._sums()):
            return sums.sum_and_count(couplings, counts)
        return self.weighted_sum(couplings), counts.expand(self.shape[:3]).sum(1)

    def moments(self, weights: Tensor, least: float = 1e-8) -> tuple[Tensor, Tensor, Tensor]:
        """Each parent's total weight (B, J), and its votes' weighted mean and variance (B, J, E), from one sweep.

        The weights broadcast to (B, I, J), and are not negative. The sums are divided by their total plus `least`.
        """
        weights = self._by_pair("weights", weights)
        if sums := self._sums():
            mass, mean, variance = (self._result(x) for x in sums.moments(weights, least))
            return mass, mean, variance
        mass = weights.expand(self.shape[:3]).sum(1)
        shares = weights / (mass.unsqueeze(1) + least)
        mean = self.weighted_sum(shares)
        return mass, mean, self.spread(mean, shares)

    def keep(self, value: Any) -> Tensor:
        """The value as it is. In a fused iteration, the first sweep that needs it stores it for the rest."""
        return cast(Tensor, value.kept()) if isinstance(value, Pairwise) else value

    def share_out(self, logits: Tensor) -> Tensor:
        """The softmax of logits (B, I, J) over all the parents that see a child: in a local layer, across windows."""
        return logits.softmax(-1)

    def _sum_distances(self, wanted: DistanceSum, centres: Tensor, scales: Tensor) -> Tensor:
        function = wanted.reference if self.backend == "reference" or is_exporting() else wanted.in_chunks
        return function(*self._operands(), centres, scales)

    def _sums(self) -> FusedSums | None:
        """The kernels, if they serve this layer."""
        recording = torch.is_grad_enabled()
        if recording not in self._kernels:
            u, weight = self._operands() if self._block is None else (self._operands()[0], self._block.to(self._dtype))
            backend = sweep_backend(u, weight, self.backend)
            self._kernels[recording] = FusedSums(u, weight, backend) if backend else None
        return self._kernels[recording]

    def _linear_sums(self) -> FusedSums | None:
        """For a sum by itself, matrices that many positions share are better applied once, to a sum over those."""
        is_shared = self.weight.shape[0] < self.children.shape[1]
        return None if is_shared and not self._is_fused and self.backend == "auto" else self._sums()

    def _result(self, value: Any) -> Tensor:
        return value if self._is_fused else contiguous(value.stored() if isinstance(value, Pairwise) else value)

    @property
    def _is_stored(self) -> bool:
        """Not on CUDA, where the outer products in their gradients would need Triton and a C compiler."""
        return self.backend == "auto" and not self.weight.is_cuda and votes_are_small(self.children, self.weight)

    def _stored_votes(self) -> Tensor:
        """The stored votes, as (B, J, I, E)."""
        recording = torch.is_grad_enabled()
        if recording not in self._stored:
            self._stored[recording] = self.dense().transpose(1, 2).contiguous()
        return self._stored[recording]

    def _operands(self) -> tuple[Tensor, Tensor]:
        return self.children.to(self._dtype), self.weight.to(self._dtype)

    def _by_position(self, by_child: Tensor) -> Tensor:
        types = self.weight.shape[0]
        return by_child.unflatten(1, (by_child.shape[1] // types, types))

    def _by_pair(self, name: str, value: Any) -> Any:
        if isinstance(value, Pairwise):
            return value
        return broadcastable(name, value, "B, I, J", self.shape[:3], self._dtype)

    def _by_parent(self, name: str, value: Tensor) -> Tensor:
        value = broadcastable(name, value, "B, J, E", self._parents_shape, self._dtype)
        return value if value.shape == self._parents_shape else value.expand(self._parents_shape)


def acting_on_rows(weight: Tensor) -> Tensor:
    """(T, J, n, n) as the (T, J, n², n²) that takes a flattened pose to pose @ weight."""
    side = weight.shape[2]
    places = torch.arange(side**2, device=weight.device).view(side, side).T
    on_diagonal = torch.eye(side, dtype=torch.bool, device=weight.device)[:, None, :, None]
    places = places[None, :, None, :].where(on_diagonal, side**2).flatten()  # past the matrix lies a zero
    padded = torch.nn.functional.pad(weight.flatten(2), (0, 1))
    return padded.flatten(0, 1).index_select(1, places).view(*weight.shape[:2], side**2, side**2)
