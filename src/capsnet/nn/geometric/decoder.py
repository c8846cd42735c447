"""The decoder that reconstructs an object upright, and then puts it where its pose says."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.nn.decoders import MaskedDecoder, check_poses
from capsnet.nn.geometric.poses import POSE_DIM, Placed, place_at
from capsnet.nn.losses import multi_hot

_MOST_DECODED_VALUES = 4096


class PoseDecoder(torch.nn.Module):
    """Dense layers decode the class and the content alone. The pose is applied by geometry, so any pose is exact.

    Args:
        capsules: The number of class capsules, J.
        dim: The numbers in a class capsule, as `Placed.capsules` makes it.
        output_shape: The shape of a reconstruction, (C, H, W).
        hidden: The widths of the hidden layers.
        device: Where the weights lie.
        dtype: The weights' type.
    """

    background: Tensor

    def __init__(
        self,
        capsules: int,
        dim: int,
        output_shape: Sequence[int],
        *,
        hidden: Sequence[int] = (128, 256),
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if len(output_shape) != 3 or dim <= POSE_DIM:
            raise CapsnetError(
                f"The decoder needs an output_shape (C, H, W) and a dim above 5, and got {output_shape} and {dim}."
            )
        self.capsule_shape = (capsules, dim)
        channels, height, width = output_shape
        shrink = max(1.0, math.sqrt(channels * height * width / _MOST_DECODED_VALUES))
        grid = [math.ceil(side / shrink) for side in (height, width)]
        self.size = (height, width)
        self.upright = MaskedDecoder(capsules, dim - POSE_DIM + 1, output_shape, hidden=hidden, grid=grid)
        self.register_buffer("background", torch.zeros(channels, 1, 1))
        self.to(device, dtype)

    def forward(self, poses: Tensor, chosen: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """Decode those of `poses` (B, J, E) that are `chosen`, by indices (B,) or a multi-hot (B, J), on one canvas."""
        check_poses(poses, self.capsule_shape)
        return self.draw(Placed.from_capsules(poses), chosen, size)

    def draw(self, objects: Placed, chosen: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        size = size or self.size
        present = multi_hot(chosen, objects.content)
        one_each = torch.arange(len(chosen), device=chosen.device), chosen.long()  # which a card need not count
        rows, classes = one_each if chosen.ndim == 1 else present.nonzero(as_tuple=True)
        upright = self.draw_upright(objects.content[rows], classes)
        layers = place_at(upright - self.background, objects.poses[rows, classes], size)
        canvas = layers.new_zeros(len(chosen), len(self.background), *size).index_add(0, rows, layers)
        return (canvas + self.background).clamp(0, 1)

    def draw_upright(self, content: Tensor, chosen: Tensor) -> Tensor:
        """Decode the `chosen` of each sample's content (B, J, D) as the training images lie."""
        return self.upright(torch.nn.functional.pad(content, (0, 1), value=1.0), chosen)  # the 1 tells the class
