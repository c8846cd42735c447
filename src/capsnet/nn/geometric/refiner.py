"""A second look at each object in its own frame, where it always has the same place, direction and size."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.nn.geometric.capsules import agreement, mean_pose, squared_distance
from capsnet.nn.geometric.poses import POSE_DIM, centres, make_poses
from capsnet.nn.geometric.trunk import COARSEST, Stage

_TOLERANCES = (0.15, 0.15, 0.45, 0.45, 0.35)


class Refined(NamedTuple):
    """Poses are in the frame that was looked at, whose unit is the object's size."""

    poses: Tensor  # (B, K, 5)
    values: Tensor  # (B, K, V)
    votes: Tensor  # (B, K, 5, parts)


def views_from(
    pictures: Tensor, frames: Tensor, size: tuple[int, int], unit: float, extent: Sequence[int] | None = None
) -> Tensor:
    """Windows (B, K, C, *size) on each image at its frames (B, K, 5). A frame's scale spans `unit` window pixels.

    `extent` is the images' height and width in the frames' pixels, if they have been resized since.
    """
    height, width = extent or pictures.shape[2:]
    x, y, cos, sin, log_scale = frames.unbind(-1)
    across, up = log_scale.exp() / unit * cos, log_scale.exp() / unit * sin
    right, down = torch.broadcast_tensors(*centres(size, 1, frames))
    points = torch.stack([right, down, torch.ones_like(right)]).flatten(1)
    to_x = torch.stack([across, up, x], -1) * (2 / width)
    to_y = torch.stack([-up, across, y], -1) * (2 / height)
    views = functional.grid_sample(pictures, (torch.stack([to_x, to_y], -2) @ points).mT, align_corners=False)
    return views.transpose(1, 2).unflatten(3, size)


class PoseRefiner(torch.nn.Module):
    """A grid of parts, each with weights of its own, votes for a correction to the pose and for further values.

    Args:
        in_channels: The channels of the input.
        width: The channels of the first layer.
        values: How many further values it gives for each object.
        window: The view's height and width, in multiples of 8.
        unit: How many of its pixels the object spans.
        pooled: A control, in which every vote counts whether it agrees or not.
        deep: Add a layer at each of the two finer sizes, which helps to tell an object from a busy ground.
    """

    tolerances: Tensor

    def __init__(
        self,
        in_channels: int,
        width: int,
        values: int,
        window: tuple[int, int],
        unit: int,
        *,
        pooled: bool = False,
        deep: bool = False,
    ) -> None:
        super().__init__()
        self.window, self.unit, self.pooled = window, unit, pooled
        self.layers = torch.nn.Sequential(
            Stage(in_channels, width, 4),
            *[Stage(width, width, 3) for _ in range(deep)],
            Stage(width, 2 * width, 4),
            *[Stage(2 * width, 2 * width, 3) for _ in range(deep)],
            Stage(2 * width, 2 * width, 3),
            Stage(2 * width, 4 * width, 4),
            Stage(4 * width, 4 * width, 3),
        )
        parts = window[0] * window[1] // COARSEST**2
        self.weight = torch.nn.Parameter(0.02 * torch.randn(parts, 4 * width, POSE_DIM + values))
        self.bias = torch.nn.Parameter(torch.zeros(POSE_DIM + values, parts))
        self.register_buffer("tolerances", torch.tensor(_TOLERANCES), persistent=False)

    def forward(self, pictures: Tensor, frames: Tensor) -> Refined:
        return self.read(views_from(pictures, frames, self.window, self.unit))

    def read(self, views: Tensor) -> Refined:
        """The same for views (B, K, C, *window) that are already cut out."""
        parts = self.layers(views.flatten(0, 1).contiguous(memory_format=torch.channels_last)).flatten(2)
        said = (parts.permute(2, 0, 1).contiguous() @ self.weight).permute(1, 2, 0) + self.bias
        said = said.unflatten(0, views.shape[:2])
        right, down, turn, log_scale, logits = said[:, :, :POSE_DIM].unbind(2)
        votes = make_poses(right / 8, down / 8, turn / 4, (log_scale / 8).clamp(-1, 1), dim=2)
        couplings = logits.softmax(-1)
        if not self.pooled:
            distances = squared_distance(votes, mean_pose(votes, couplings), self.tolerances)
            couplings = couplings * agreement(distances).detach()
        return Refined(mean_pose(votes, couplings), said[:, :, POSE_DIM:].mean(-1), votes)
