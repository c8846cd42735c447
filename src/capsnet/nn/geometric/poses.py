"""Geometric poses, (x, y, cos, sin, log scale) along the last axis, and the capsules that have them.

x runs right and y down, in pixels from the image's centre. The angle is counter-clockwise, as the image is seen.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.ops.operators import is_eager

_PIXELS_IN_A_UNIT = 16.0  # keeps a place from swamping the other numbers of a capsule
_MOST_KEPT = 2**16  # points in a grid
POSE_DIM = 5


class Placed(NamedTuple):
    """Capsules that lie somewhere in the image.

    Attributes:
        poses: (B, I, 5): x and y in pixels from the centre, the angle's cos and sin, and log scale.
        content: (B, I, D): what it looks like in its own frame, so the same however it lies.
        activations: How sure each capsule is, (B, I).
    """

    poses: Tensor
    content: Tensor
    activations: Tensor

    def capsules(self) -> Tensor:
        """Vectors (B, I, 5 + D) whose lengths are the activations, and whose directions hold all the rest."""
        whole = torch.cat([self.poses[..., :2] / _PIXELS_IN_A_UNIT, self.poses[..., 2:], self.content], -1)
        return whole * (self.activations / torch.linalg.vector_norm(whole, dim=-1)).unsqueeze(-1)

    @classmethod
    def from_capsules(cls, capsules: Tensor) -> Self:
        """The inverse of `capsules`. It can be undone because cos² + sin² is 1."""
        unit = torch.linalg.vector_norm(capsules[..., 2:4], dim=-1, keepdim=True)
        whole = capsules / unit.clamp(min=torch.finfo(capsules.dtype).tiny)
        poses = torch.cat([whole[..., :2] * _PIXELS_IN_A_UNIT, whole[..., 2:POSE_DIM]], -1)
        return cls(poses, whole[..., POSE_DIM:], torch.linalg.vector_norm(capsules, dim=-1))


def make_poses(x: Tensor, y: Tensor, radians: Tensor, log_scale: Tensor, dim: int = -1) -> Tensor:
    return torch.stack(torch.broadcast_tensors(x, y, radians.cos(), radians.sin(), log_scale), dim)


def compose(outer: Tensor, inner: Tensor, dim: int = -1) -> Tensor:
    """Where a thing lies in the image, if it lies at `inner` in a frame that lies at `outer`."""
    x, y, cos, sin, log_scale = outer.split(1, dim)  # an exported `unbind` has twice the operations
    right, down, inner_cos, inner_sin, inner_log_scale = inner.split(1, dim)
    across, up = log_scale.exp() * cos, log_scale.exp() * sin
    composed = (
        x + across * right + up * down,
        y - up * right + across * down,
        cos * inner_cos - sin * inner_sin,
        sin * inner_cos + cos * inner_sin,
        log_scale + inner_log_scale,
    )
    return torch.cat(composed, dim)


def invert(poses: Tensor) -> Tensor:
    """The image's pose in the thing's own frame."""
    x, y, cos, sin, log_scale = poses.unbind(-1)
    shrink = (-log_scale).exp()
    return torch.stack([shrink * (sin * y - cos * x), -shrink * (sin * x + cos * y), cos, -sin, -log_scale], -1)


def zoomed(poses: Tensor, factor: float) -> Tensor:
    """Poses (..., 5) in an image that is `factor` times as large."""
    return torch.cat([poses[..., :2] * factor, poses[..., 2:4], poses[..., 4:] + math.log(factor)], -1)


def times_angle(poses: Tensor, factor: float) -> Tensor:
    """Times the symmetry, rotations that look alike become one pose. Times its inverse, that is a frame again."""
    if factor == 1:
        return poses
    radians = torch.atan2(poses[..., 3:4], poses[..., 2:3]) * factor
    return torch.cat([poses[..., :2], radians.cos(), radians.sin(), poses[..., 4:]], -1)


def take(values: Tensor, rows: Tensor) -> Tensor:
    """The `rows` (B, K) of each image's values (B, N, V)."""
    return values.gather(1, rows.unsqueeze(-1).expand(-1, -1, values.shape[-1]))


def to_placements(poses: Tensor, size: Sequence[int]) -> Tensor:
    """Poses in an image of `size`, as users see them: (degrees, x and y from the top left corner, scale)."""
    x, y, cos, sin, log_scale = poses.split(1, -1)
    return torch.cat([torch.atan2(sin, cos).rad2deg(), x + size[1] / 2, y + size[0] / 2, log_scale.exp()], -1)


def from_placements(placements: Tensor, size: Sequence[int]) -> Tensor:
    degrees, x, y, scale = placements.unbind(-1)
    return make_poses(x - size[1] / 2, y - size[0] / 2, degrees.deg2rad(), scale.log())


def centres(size: tuple[int, int], step: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """The x (W,) and y (H, 1) of a centred grid of points, `step` pixels apart."""
    y, x = ((torch.arange(side, device=like.device, dtype=like.dtype) - (side - 1) / 2) * step for side in size)
    return x, y.unsqueeze(1)


def grid_points(size: tuple[int, int], step: float, like: Tensor) -> Tensor:
    """The same points, row by row, as (3, H·W): their x, their y, and ones. They must not be changed."""
    if like.is_cpu and is_eager(like) and size[0] * size[1] <= _MOST_KEPT:
        return _kept_points(tuple(size), step, like.dtype)
    return _points(size, step, like)


def _points(size: Sequence[int], step: float, like: Tensor) -> Tensor:
    x, y = torch.broadcast_tensors(*centres((size[0], size[1]), step, like))
    return torch.stack([x, y, torch.ones_like(x)]).flatten(1)


@lru_cache(maxsize=32)
def _kept_points(size: tuple[int, ...], step: float, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor could not be saved by later calls
        return _points(size, step, torch.empty(0, dtype=dtype, device="cpu"))


def view_from(images: Tensor, frames: Tensor, size: tuple[int, int]) -> Tensor:
    """What a window of `size` sees of images (B, C, H, W) when it lies at `frames` (B, 5). Outside them is 0."""
    x, y, cos, sin, log_scale = frames[:, None, None].unbind(-1)
    right, down = centres(size, 1, frames)
    across, up = log_scale.exp() * cos, log_scale.exp() * sin
    height, width = images.shape[2:]
    grid = [(x + across * right + up * down) * (2 / width), (y - up * right + across * down) * (2 / height)]
    return functional.grid_sample(images.to(frames.dtype), torch.stack(grid, -1), align_corners=False)


def place_at(images: Tensor, poses: Tensor, size: tuple[int, int]) -> Tensor:
    """Put each image on an empty canvas of `size`, with its centre, direction and scale at its pose."""
    return view_from(images, invert(poses), size)
