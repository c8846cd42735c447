"""The control: couplings that mean nothing (Paik et al. 2019)."""

import torch
from torch import Tensor

from capsnet.ops import Votes, squash
from capsnet.routing.rule import PARENT, LayerShape, Routed, Routing


class RandomRouting(Routing):
    """Couplings drawn once and kept: the control that shows whether their values matter."""

    couplings: Tensor

    def __init__(self) -> None:
        super().__init__()

    def build(self, shape: LayerShape) -> None:
        logits = torch.randn(shape.fixed_children("couplings"), shape.out_capsules)
        self.register_buffer("couplings", logits.softmax(PARENT))

    def route(self, votes: Votes) -> Routed:
        return Routed(squash(votes.weighted_sum(self.couplings)), [self.couplings])
