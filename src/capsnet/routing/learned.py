"""Couplings as parameters (after Ramasinghe, Athuraliya and Khan 2018)."""

from collections.abc import Callable

from torch import Tensor

from capsnet import ops
from capsnet.routing.dynamic import DynamicRouting


class LearnedRouting(DynamicRouting):
    """Couplings trained by backpropagation, the same for every sample. One pass, so it is quick."""

    def __init__(
        self, *, bias: bool = False, leaky: bool = False, squash: Callable[[Tensor], Tensor] = ops.squash
    ) -> None:
        super().__init__(iterations=1, prior=True, bias=bias, leaky=leaky, squash=squash)
