"""The control: no routing at all."""

from collections.abc import Callable

from torch import Tensor

from capsnet import ops
from capsnet.routing.dynamic import DynamicRouting


class UniformRouting(DynamicRouting):
    """Every coupling is 1/J: the control that shows what routing adds."""

    def __init__(self, *, bias: bool = False, squash: Callable[[Tensor], Tensor] = ops.squash) -> None:
        super().__init__(iterations=1, bias=bias, squash=squash)
