"""Networks for a glimpse of each object in its own frame, where it always has the same place, direction and size."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.types import Device

from capsnet.nn.geometric.capsules import agreement, mean_pose, squared_distance
from capsnet.nn.geometric.poses import POSE_DIM, centres, grid_points
from capsnet.nn.geometric.trunk import COARSEST, Stage, channels_last
from capsnet.ops.checks import without_autocast

_TOLERANCES = (0.15, 0.15, 0.45, 0.45, 0.35)


class Refined(NamedTuple):
    """Poses are in the frame of the glimpse, whose unit is the object's size."""

    poses: Tensor  # (B, K, 5)
    values: Tensor  # (B, K, V)
    votes: Tensor  # (B, K, 5, parts)


def views_from(images: Tensor, frames: Tensor, size: tuple[int, int], unit: float) -> Tensor:
    """Windows (B, K, C, *size) on each image at its frames (B, K, 5). A frame's scale spans `unit` window pixels."""
    return sampled(images, view_points(frames, size, unit, images.shape[2:]), size)


def view_points(frames: Tensor, size: tuple[int, int], unit: float, extent: Sequence[int]) -> Tensor:
    """The x and y (B, K, 2, pixels) of those windows' pixels, from −1 to 1 across an image of this height and width."""
    x, y, cos, sin, log_scale = frames.split(1, -1)
    step = log_scale.exp() / unit
    across, up = step * cos, step * sin
    to_x = torch.cat([across, up, x], -1) * (2 / extent[1])
    to_y = torch.cat([-up, across, y], -1) * (2 / extent[0])
    points = grid_points(size, 1, frames)
    with without_autocast(frames.device):
        if not torch.compiler.is_exporting():
            return torch.stack([to_x, to_y], -2) @ points
        # ONNX needs each x beside its y, and a product puts them there sooner than a transposition does.
        paired = (torch.eye(2)[:, None, None] * points.unsqueeze(-1)).flatten(0, 1).flatten(1)
        return (torch.cat([to_x, to_y], -1) @ paired).unflatten(-1, (-1, 2)).mT


def sampled(images: Tensor, points: Tensor, size: tuple[int, int]) -> Tensor:
    with without_autocast(images.device):
        views = functional.grid_sample(images, points.mT, align_corners=False)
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
        deep: Add a layer at each of the two finer sizes, which helps to tell an object from a busy background.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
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
        device: Device = None,
        dtype: torch.dtype | None = None,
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
        self.to(device, dtype)

    def forward(self, images: Tensor, frames: Tensor) -> Refined:
        return self.read(self.views(images, frames))

    def views(self, images: Tensor, frames: Tensor) -> Tensor:
        return views_from(images, frames, self.window, self.unit)

    def read(self, views: Tensor) -> Refined:
        """The same for views (B, K, C, *window) that are already cut out."""
        parts = self.layers(channels_last(views.flatten(0, 1))).flatten(2)
        with without_autocast(views.device):
            outputs = parts.permute(2, 0, 1).to(self.weight.dtype).contiguous() @ self.weight
        outputs = (outputs.permute(1, 2, 0) + self.bias).unflatten(0, views.shape[:2])
        places, angles, log_scale, logits, values = outputs.split([2, 1, 1, 1, len(self.bias) - POSE_DIM], 2)
        radians = angles / 4
        votes = torch.cat([places / 8, radians.cos(), radians.sin(), (log_scale / 8).clamp(-1, 1)], 2)
        couplings = logits.squeeze(2).softmax(-1)
        if not self.pooled:
            distances = squared_distance(votes, mean_pose(votes, couplings), self.tolerances)
            couplings = couplings * agreement(distances).detach()
        return Refined(mean_pose(votes, couplings), values.mean(-1), votes)


class PartDecoder(torch.nn.Module):
    """Glimpses (N, C, S, S), each centred on its object, to that object's mask and a map for each of its keypoints.

    It is a small U-Net that also knows where in the frame each pixel lies, and so which object is meant.

    Args:
        in_channels: The channels of the input.
        width: The channels of the first layer.
        keypoints: The number of keypoints, P.
        side: S, a multiple of 8.
    """

    places: Tensor

    def __init__(self, in_channels: int, width: int, keypoints: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.fine = torch.nn.Sequential(Stage(in_channels + 2, width, 4), Stage(width, width, 3))
        self.middle = torch.nn.Sequential(Stage(width, 2 * width, 4), Stage(2 * width, 2 * width, 3))
        self.down = Stage(2 * width, 4 * width, 4)
        self.coarse = torch.nn.Sequential(
            Stage(4 * width, 4 * width, 3), Stage(4 * width, 4 * width, 3), Stage(4 * width, 2 * width, 1)
        )
        self.middle_up = torch.nn.Sequential(Stage(2 * width, 2 * width, 3), Stage(2 * width, width, 1))
        self.fine_up = Stage(width, 2 * width, 3)
        self.embedding = torch.nn.Parameter(torch.zeros(1, side // 8, side // 8, 4 * width))
        self.head = torch.nn.Linear(2 * width, 4 + keypoints)  # a mask's logit for each of a cell's four pixels
        places = torch.stack(torch.broadcast_tensors(*centres((side, side), 4 / side, torch.ones(1, device="cpu"))))
        self.register_buffer("places", places.to(self.embedding.device), persistent=False)

    def forward(self, glimpses: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the masks (N, S, S), and of the keypoints' places (N, P, S/2, S/2)."""
        x = torch.cat([glimpses, self.places.expand(glimpses.shape[0], -1, -1, -1)], 1)
        fine = self.fine(channels_last(x))
        middle = self.middle(fine)
        coarse = self.down(middle)
        coarse = self.coarse(coarse + self.embedding.permute(0, 3, 1, 2).to(coarse.dtype))
        middle = self.middle_up(middle + functional.interpolate(coarse, scale_factor=2.0))
        fine = self.fine_up(fine + functional.interpolate(middle, scale_factor=2.0))
        maps = self.head(fine.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).to(glimpses.dtype)
        return functional.pixel_shuffle(maps[:, :4], 2).squeeze(1), 2 * maps[:, 4:].contiguous()
