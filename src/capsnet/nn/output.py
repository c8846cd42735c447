"""What a capsule model returns."""

from typing import NamedTuple

from torch import Tensor


class CapsuleOutput(NamedTuple):
    """The class capsules of a batch."""

    poses: Tensor  # (B, J, E)
    lengths: Tensor  # (B, J), each between 0 and 1
    reconstruction: Tensor | None = None  # shaped as the input; only with a target and a decoder
