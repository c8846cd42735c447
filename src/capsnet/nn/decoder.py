"""The decoder that draws the input again from its class capsules."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from capsnet.errors import CapsnetError, format_shape
from capsnet.nn.checks import check_counts, presence
from capsnet.ops.checks import describe

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


class MaskedDecoder(torch.nn.Module):
    """Zero all capsules but the chosen ones, then draw values in 0..1 through dense layers.

    Args:
        capsules, dim: the class capsules' number and width.
        output_shape: (C, L), (C, H, W) or (C, Z, H, W).
        hidden: the widths of the hidden layers.
        grid: draw at this smaller size and enlarge, so that the parameters do not grow with the picture.
    """

    def __init__(
        self,
        capsules: int,
        dim: int,
        output_shape: Sequence[int],
        *,
        hidden: Sequence[int] = (512, 1024),
        grid: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.capsule_shape = (capsules, dim)
        self.output_shape = tuple(output_shape)
        self.drawn_shape = self.output_shape if grid is None else (output_shape[0], *grid)
        if len(output_shape) - 1 not in _LINEAR_MODES or len(self.drawn_shape) != len(output_shape):
            raise CapsnetError(
                "output_shape must be (C, L), (C, H, W) or (C, Z, H, W), and grid must have its axes but for C. "
                f"They are {self.output_shape} and {grid}."
            )
        widths = [capsules * dim, *hidden, math.prod(self.drawn_shape)]
        check_counts(capsules=capsules, dim=dim, **{"Each layer's width": min(widths)})
        layers = [layer for pair in pairwise(widths) for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
        self.layers = torch.nn.Sequential(*layers[:-1], torch.nn.Sigmoid())

    def forward(self, poses: Tensor, chosen: Tensor) -> Tensor:
        """Draw `poses` (B, J, E), keeping the classes in `chosen`: indices (B,) or a multi-hot (B, J)."""
        if not isinstance(poses, Tensor) or poses.shape[1:] != self.capsule_shape:
            raise CapsnetError(
                f"The decoder needs poses B×{format_shape(self.capsule_shape)}, and got {describe(poses)}."
            )
        masked = poses * presence(chosen, poses).unsqueeze(-1)
        drawn = self.layers(masked.flatten(1)).unflatten(1, self.drawn_shape)
        if self.drawn_shape == self.output_shape:
            return drawn
        return torch.nn.functional.interpolate(drawn, self.output_shape[1:], mode=_LINEAR_MODES[drawn.ndim - 2])
