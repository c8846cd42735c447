"""The control: no routing at all."""

from collections.abc import Callable

from torch import Tensor

from capsnet import ops
from capsnet.errors import CapsnetError
from capsnet.routing.dynamic import DynamicRouting


class UniformRouting(DynamicRouting):
    """Every coupling is 1/J: the control that shows what routing adds."""

    def __init__(
        self, *, iterations: int = 1, bias: bool = False, squash: Callable[[Tensor], Tensor] = ops.squash
    ) -> None:
        if iterations != 1:
            raise CapsnetError(f"Uniform routing has one pass, not {iterations!r}. Leave iterations out.")
        super().__init__(iterations=1, bias=bias, squash=squash)
