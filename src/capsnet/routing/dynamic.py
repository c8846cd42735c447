"""Dynamic routing (Sabour, Frosst and Hinton 2017), and the same in attention's direction."""

from collections.abc import Callable

import torch
from torch import Tensor

from capsnet import ops
from capsnet.ops import Votes
from capsnet.ops.routing.reference import couple
from capsnet.routing.rule import CHILD, LayerShape, Routed, Routing
from capsnet.routing.vectors import child_mask


class DynamicRouting(Routing):
    """Routing by agreement (Sabour et al. 2017): the default, and the one with fused kernels.

    Args:
        iterations: The number of routing passes.
        prior: Learn the starting logits.
        bias: Learn a vector for each parent, which is added before the squash.
        leaky: Let a child go to no parent.
        squash: The function that brings a capsule to a length under 1.
        detach_agreement: Let gradients flow through the last pass only.
    """

    prior: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        *,
        iterations: int = 3,
        prior: bool = False,
        bias: bool = False,
        leaky: bool = False,
        squash: Callable[[Tensor], Tensor] = ops.squash,
        detach_agreement: bool = False,
    ) -> None:
        super().__init__(iterations=iterations)
        self.has_prior = prior
        self.has_bias = bias
        self.leaky = leaky
        self.squash = squash
        self.detach_agreement = detach_agreement

    def build(self, shape: LayerShape) -> None:
        self.prior = None
        if self.has_prior:
            self.prior = torch.nn.Parameter(torch.zeros(shape.fixed_children("a logit"), shape.out_capsules))
        self.bias = torch.nn.Parameter(torch.zeros(shape.out_capsules, shape.out_dim)) if self.has_bias else None

    def route(self, votes: Votes) -> Routed:
        logits = votes.children.new_zeros(votes.shape[2]) if self.prior is None else self.prior
        couplings = []
        for remaining in reversed(range(self.iterations)):
            couplings.append(couple(logits, self.leaky))  # each child shares itself out
            sums = votes.weighted_sum(couplings[-1])
            parents = self.squash(sums if self.bias is None else sums + self.bias)
            if remaining:
                agreement = votes.agreement(parents)
                logits = logits + (agreement.detach() if self.detach_agreement else agreement)
        return Routed(parents, couplings)

    @property
    def has_kernels(self) -> bool:
        return self.squash is ops.squash and type(self).route is DynamicRouting.route

    def forward(self, votes: Votes) -> Tensor:
        if not self.has_kernels:
            return super().forward(votes)
        return ops.dynamic_routing(
            votes.children,
            votes.weight,
            iterations=self.iterations,
            prior=self.prior,
            bias=self.bias,
            leaky=self.leaky,
            shared=votes.shared,
            detach_agreement=self.detach_agreement,
            backend=votes.backend,
        )

    def extra_repr(self) -> str:
        return f"iterations={self.iterations}, prior={self.has_prior}, bias={self.has_bias}, leaky={self.leaky}"


class TopDownRouting(Routing):
    """Parents choose children, as in a transformer: dynamic routing with the softmax over the children."""

    fuses_passes = True

    def __init__(self, *, iterations: int = 3) -> None:
        super().__init__(iterations=iterations)

    def vote_length(self, children: int, parents: int) -> float:
        return 2.0  # a parent is a mean of votes, so only a vote longer than 1 can make it long

    def route(self, votes: Votes) -> Routed:
        present = child_mask(votes)
        start = logits = (1 - present) * torch.finfo(present.dtype).min
        couplings, total = [], present.new_zeros(())
        for remaining in reversed(range(self.iterations)):
            couplings.append(logits.softmax(CHILD))
            parents = ops.squash(votes.weighted_sum(couplings[-1]))
            if remaining:
                total = total + parents  # the agreements of all passes add up to the agreement with this
                logits = start + votes.agreement(total)
        return Routed(parents, couplings)
