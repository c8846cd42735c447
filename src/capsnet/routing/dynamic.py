"""Dynamic routing (Sabour, Frosst and Hinton 2017)."""

from collections.abc import Callable

import torch
from torch import Tensor

from capsnet import ops
from capsnet.errors import CapsnetError
from capsnet.ops import Votes
from capsnet.ops.reference import couple
from capsnet.routing.rule import LayerShape, Routed, Routing


class DynamicRouting(Routing):
    """Routing by agreement (Sabour et al. 2017): the default, and the one with fused kernels."""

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
        super().__init__()
        if isinstance(iterations, bool) or not isinstance(iterations, int) or iterations < 1:
            raise CapsnetError(f"iterations counts passes, so it must be an integer from 1 up, not {iterations!r}.")
        self.iterations = iterations
        self.has_prior = prior
        self.has_bias = bias
        self.leaky = leaky
        self.squash = squash
        self.detach_agreement = detach_agreement

    def build(self, shape: LayerShape) -> None:
        if self.squash is not ops.squash and not callable(self.squash):
            raise CapsnetError(f"squash must be a function from capsules to capsules, and is {self.squash!r}.")
        self.prior = None
        if self.has_prior:
            if shape.in_capsules is None:
                raise CapsnetError("A learned prior has a logit for each child. Give the layer a fixed in_capsules.")
            self.prior = torch.nn.Parameter(torch.zeros(shape.in_capsules, shape.out_capsules))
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

    def forward(self, votes: Votes) -> Tensor:
        if self.squash is not ops.squash or type(self).route is not DynamicRouting.route:
            if votes.backend in ("cpu", "triton"):
                raise CapsnetError(
                    f"The {votes.backend!r} back end knows only the 2017 rule and its squash. Use backend='auto'."
                )
            return self.route(votes).parents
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
