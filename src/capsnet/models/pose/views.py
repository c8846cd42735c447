"""What the pose model's two networks are shown of an image: windows at any pose and size, with even contrast."""

import math
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.nn.geometric.poses import grid_points
from capsnet.nn.geometric.refiner import sampled, view_points, views_from
from capsnet.nn.geometric.trunk import COARSEST

ObjectKind = Literal["ink", "cutouts", "photos"]

VOTING_UNIT = 24  # the pixels of an object, as the cells see it

_LONGEST_STEP = 1.7  # pixels from one sample to the next; longer steps would skip thin strokes
_FAINTEST = 0.02  # a deviation below this is grain, and is not brought up to full contrast
_INK_GAIN, _INK_FALL = 3.0, 5.0  # the lift of the ink's own tone, and how fast that falls off towards the mean tone


class Pyramid:
    """Images (B, C, H, W) at every halving of their size. Beyond its edges, an image has the median tone of its rim."""

    def __init__(self, x: Tensor, longest_step: float) -> None:
        """`longest_step` is the most pixels that any view will take from one sample to the next."""
        self.size, self.canvas = x.shape[2:], rim_of(x)
        self.levels = [x - self.canvas]
        for _ in range(level_for(longest_step)):
            halved = [(side + 1) // 2 for side in self.levels[-1].shape[2:]]
            self.levels.append(functional.interpolate(self.levels[-1], halved, mode="bilinear"))

    def whole(self, step: float, size: tuple[int, int]) -> Tensor:
        """A centred, upright window (B, C, *size) whose samples are `step` pixels apart."""
        level = self.levels[level_for(step)]
        x, y, _ = grid_points(size, 1, level).unflatten(1, size)
        grid = torch.stack([x * (2 * step / self.size[1]), y * (2 * step / self.size[0])], -1)
        return functional.grid_sample(level, grid.expand(level.shape[0], -1, -1, -1), align_corners=False) + self.canvas

    def views(self, frames: Tensor, size: tuple[int, int], unit: float) -> Tensor:
        """Windows (B, K, C, *size) at frames (B, K, 5), each from the finest level that it does not skip."""
        if len(self.levels) == 1:
            return views_from(self.levels[0], frames, size, unit) + self.canvas.unsqueeze(1)
        atlas, placings = self._atlas
        halvings = ((frames[..., 4] - math.log(unit * _LONGEST_STEP)) / math.log(2)).ceil().nan_to_num()
        scale, middle, reach = placings[halvings.clamp(0, len(self.levels) - 1).long()].unsqueeze(-1).unbind(2)
        points = view_points(frames, size, unit, self.size).minimum(reach).maximum(-reach)
        return sampled(atlas, torch.addcmul(middle, points, scale), size) + self.canvas.unsqueeze(1)

    @cached_property
    def _atlas(self) -> tuple[Tensor, Tensor]:
        """The levels below each other with a rim of zeros, so that one pass samples them all, and where each lies.

        A level's place (3, 2) is its size and its centre in the atlas, and how far its rim reaches, each as x and y.
        """
        width, height = self.size[1] + 2, sum(level.shape[2] + 2 for level in self.levels)
        padded, placings, top = [], [], 0
        for level in self.levels:
            rows, columns = level.shape[2:]
            padded.append(functional.pad(level, (1, width - columns - 1, 1, 1)))
            middle = [(columns + 2) / width - 1, (2 * top + rows + 2) / height - 1]
            placings.append([[columns / width, rows / height], middle, [1 + 1 / columns, 1 + 1 / rows]])
            top += rows + 2
        return torch.cat(padded, 2), self.canvas.new_tensor(placings)


def level_for(step: float) -> int:
    return max(0, math.ceil(math.log2(step / _LONGEST_STEP)))


def rim(x: Tensor) -> Tensor:
    """The values along each image's edges, (B, C, N)."""
    return torch.cat([x[:, :, 0], x[:, :, -1], x[..., 0], x[..., -1]], -1)


def rim_of(x: Tensor) -> Tensor:
    """Their median, (B, C, 1, 1). ONNX has a sort and no median."""
    values = rim(x)
    return values.sort(-1).values[..., values.shape[-1] // 2, None, None]


def empty_canvas(x: Tensor) -> Tensor:
    """The median along the edges of all the images, (C, 1, 1)."""
    return rim(x).transpose(0, 1).flatten(1).median(1).values[:, None, None]


def in_tones_of(seen: Tensor, decoded: Tensor) -> Tensor:
    """Reconstructions (B, C, H, W) with the brightness and the contrast, of either sign, that best match the input."""
    paper, decoded = seen.mean((2, 3), keepdim=True), decoded - decoded.mean((2, 3), keepdim=True)
    contrast = (seen * decoded).sum((2, 3), keepdim=True) / decoded.square().sum((2, 3), keepdim=True).clamp(min=1e-6)
    return (paper + contrast * decoded).clamp(0, 1)


def with_local_contrast(x: Tensor) -> Tensor:
    """Each pixel against the mean and the deviation of its neighbourhood, which is about as wide as an object."""

    def around(values: Tensor) -> Tensor:
        coarse = functional.avg_pool2d(functional.avg_pool2d(values, COARSEST), 3, 1, 1, count_include_pad=False)
        return functional.interpolate(coarse, scale_factor=float(COARSEST), mode="bilinear")

    centred = x - around(x)
    return centred * (around(centred.square().mean(1, keepdim=True)) + _FAINTEST**2).rsqrt()


def with_even_contrast(views: Tensor, is_ink: bool) -> Tensor:
    """Views (..., C, S, S) to (..., 2C, S, S): each at deviation 1, and each as it is, since tone may tell a class.

    Ink is made light on dark, as far as the middle of a view tells which it is, and its own tone is lifted.
    """
    axes = (-3, -2, -1)
    centred, plain = views - views.mean(axes, keepdim=True), 2 * views - 1
    even = centred * (centred.square().mean(axes, keepdim=True) + _FAINTEST**2).rsqrt()
    if not is_ink:
        return torch.cat([even, plain], -3)
    side = views.shape[-1]
    middle = (grid_points((side, side), 1, views)[:2].square().sum(0) / (-0.16 * side**2)).exp().view(side, side)
    sign = 1 - 2 * ((centred * middle).sum(axes, keepdim=True) < 0).to(views.dtype)
    return torch.cat([even * sign, _with_ink_lifted(plain * sign)], -3)


def _with_ink_lifted(views: Tensor) -> Tensor:
    """A pen has one tone, the lightest in a view's middle. This sets it off from a background nearly as light."""
    axes, edge = (-3, -2, -1), views.shape[-1] // 5
    ink = views[..., edge:-edge, edge:-edge].amax(axes, keepdim=True)
    contrast = (ink - views.mean(axes, keepdim=True)).clamp(min=0) + 2 * _FAINTEST
    return views + _INK_GAIN * ((views - ink).abs() * (-_INK_FALL / contrast)).exp()
