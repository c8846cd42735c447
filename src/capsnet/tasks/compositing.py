"""Cutting objects out of their images, restyling them, and putting them on other backgrounds.

A batch of layers is (B, C + 1, H, W): the colour times the opacity, and then the opacity.
"""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.models.pose.views import ObjectKind, rim, rim_of
from capsnet.nn.geometric.poses import centres, invert
from capsnet.tasks.backgrounds import chance, uniform

_ROUGHEST_CANVAS = 0.12  # a rim's usual distance from its median, over the object's contrast
_MOST_COLOUR, _PALEST_CANVAS = 0.05, 0.2
_OPAQUE = 0.15  # the distance from the canvas's tone at which an object hides all of the background
_FRAGMENT, _STREWN, _TILES = 0.3, 0.17, 8  # a piece's side in objects; the share of tiles with one; tiles in a row
_SCANNED = 14  # pixels along the side of a coarse scan
_LEAST_CHANGE = 0.3  # of an image's variance, for a scramble to be no longer the object


def kind_of(x: Tensor) -> ObjectKind:
    """Ink is grey on plain black or white, cutouts are anything else on a plain canvas, and photos have none."""
    canvas = rim_of(x)
    contrast = (x - canvas).abs().amax((1, 2, 3)).clamp(min=1e-6)
    if (_roughness(x, canvas).flatten() / contrast).median() > _ROUGHEST_CANVAS:
        return "photos"
    colour = (x.amax(1) - x.amin(1)).amax((1, 2)).quantile(0.9)
    tones = canvas.mean(1).flatten()
    is_extreme = min(tones.quantile(0.9), 1 - tones.quantile(0.1)) <= _PALEST_CANVAS
    return "ink" if is_extreme and colour <= _MOST_COLOUR else "cutouts"


def cut_out(x: Tensor, kind: ObjectKind) -> tuple[Tensor, Tensor]:
    """The layers, and the canvas (B, C, 1, 1) that was under each. Ink is always made light on black."""
    canvas = rim_of(x)
    if kind == "photos":
        return functional.pad(x, (0, 0, 0, 0, 0, 1), value=1.0), canvas
    if kind == "ink":
        is_dark = canvas.mean(1, keepdim=True) > 0.5
        x, canvas = torch.where(is_dark, 1 - x, x), torch.where(is_dark, 1 - canvas, canvas)
    distance = (x - canvas).abs().amax(1, keepdim=True) - 2 * _roughness(x, canvas)
    opacity = (distance / _OPAQUE).clamp(0, 1)
    if kind == "ink":  # a pen's edge lets the background through, and dark cloth does not
        opacity = torch.where(chance(x, 0.85, 1, 1, 1), distance.clamp(0, 1), opacity)
    return torch.cat([x - (1 - opacity) * canvas, opacity], 1), canvas


def place(layers: Tensor, frames: Tensor, side: int, distortion: float = 0) -> Tensor:
    """Each layer at its frame on an empty scene, skewed and bent a little (Simard, Steinkraus and Platt 2003)."""
    height, width = layers.shape[2:]
    right, down, cos, sin, log_scale = invert(frames)[:, :, None, None].unbind(1)
    x, y = centres((side, side), 1, layers)
    across, up = log_scale.exp() * cos, log_scale.exp() * sin
    u, v = right + across * x + up * y, down - up * x + across * y  # in the object's sizes
    if distortion:
        amounts = distortion * uniform(layers, -0.4, 1, 1, 1, 1).clamp(min=0)
        stretch, skew = (0.1 * amounts * torch.randn_like(layers[:, :1, :1, :1].expand(-1, 2, 1, 1))).unbind(1)
        bends = 0.04 * amounts * layers.new_empty(len(layers), 2, 9, 9).normal_()
        knots = torch.eye(9, dtype=x.dtype, device=x.device).unsqueeze(0)
        spread = functional.interpolate(knots, side, mode="linear")[0]
        bend_u, bend_v = (spread.T @ bends @ spread).unbind(1)  # bilinear, and faster than `interpolate`
        u, v = (1 + stretch) * u + skew * v + bend_u, (1 - stretch / 3) * v + bend_v
    longer = max(height, width)
    grid = torch.stack([u * (2 * longer / width), v * (2 * longer / height)], -1)
    return functional.grid_sample(layers, grid, align_corners=False)


def over(images: Tensor, layers: Tensor) -> Tensor:
    """The layers laid over the images."""
    return torch.addcmul(layers[:, :-1], images, 1 - layers[:, -1:])


def extent_of(x: Tensor) -> float:
    """The share of the images' longer side that a centred square needs, to hold the usual object on a plain canvas."""
    contrast, (across, down) = (x - rim_of(x)).abs().amax(1), centres((x.shape[2], x.shape[3]), 1, x)
    reach = torch.maximum(across.abs(), down.abs()) * (contrast >= contrast.amax((1, 2), keepdim=True) / 8)
    return float(2 * reach.amax((1, 2)).median() + 1) / max(x.shape[2:])


def log_sides(layers: Tensor) -> Tensor:
    """The logs (B, 2) of each upright object's width and height, over its image's longer side."""
    height, width = layers.shape[2:]
    x, y = centres((height, width), 1, layers)
    weights = layers[:, -1] + 1e-6
    variances = torch.stack([(weights * along.square()).sum((1, 2)) for along in (x, y)], 1)
    return (4 * (variances / weights.sum((1, 2)).unsqueeze(1)).sqrt() / max(height, width)).clamp(0.2, 1.1).log()


def scrambled(layers: Tensor) -> tuple[Tensor, Tensor]:
    """Discs of each object trade places or rotate where they are. Also gives whether that changed it enough, (B,)."""
    height, width = layers.shape[2:]
    x, y = centres((height, width), 1, layers)
    places = torch.complex(*torch.broadcast_tensors(x, y))
    detail = (layers - layers.mean((2, 3), keepdim=True)).square().sum(1)
    changed = layers
    for _ in range(2):
        odds = (detail * (-((places.abs() / (0.3 * max(height, width))) ** 4)).exp()).flatten(1).unsqueeze(1)
        ends = places.flatten()[(odds / odds.new_empty(len(layers), 2, height * width).exponential_()).argmax(2)]
        stays, radius = chance(layers, 0.3, 1), uniform(layers, 0.13, 0.25, 1, 1) * max(height, width)
        rotations = torch.polar(torch.ones_like(ends.real), uniform(layers, 1, math.tau - 1, 2) * stays)
        before = changed
        sources = torch.where(stays, ends, ends.flip(1))
        for end, source, rotation in zip(ends.T, sources.T, rotations.T, strict=True):
            offsets = places - end[:, None, None]
            taken = source[:, None, None] + rotation[:, None, None] * offsets
            # Clamped by hand, since MPS has no border padding.
            right, down = taken.real.clamp(x[0], x[-1]), taken.imag.clamp(y[0], y[-1])
            grid = torch.stack([right * (2 / width), down * (2 / height)], -1)
            disc = functional.grid_sample(before, grid, align_corners=False)
            changed = changed.lerp(disc, (5 * (1 - offsets.abs() / radius) + 0.5).clamp(0, 1).unsqueeze(1))
    return changed, (changed - layers).square().sum((1, 2, 3)) > _LEAST_CHANGE * detail.sum((1, 2))


def thinned(layers: Tensor) -> Tensor:
    """Ink as a finer pen would have drawn it: the ridge of each stroke."""
    smooth = (layers + 2 * functional.avg_pool2d(layers, 3, 1, 1)).clamp(min=0)
    return (smooth / functional.max_pool2d(smooth, 3, 1, 1).clamp(min=1.0)) ** 6 * layers


def mottled(layers: Tensor) -> Tensor:
    """Ink as a coarse scan shows it: spread out, and of uneven tone along a stroke."""
    coarse = coarsened(layers, _SCANNED)
    coarse = (coarse * uniform(layers, 0.7, 2.0, 1, _SCANNED, _SCANNED)).clamp(max=1)
    return functional.interpolate(coarse, layers.shape[2:], mode="bilinear")


def coarsened(images: Tensor, side: int) -> Tensor:
    """Resized by area to side × side. It is two products, since MPS cannot resize by area by a fraction."""
    down, across = (_area_weights(old, side, images.dtype, images.device) for old in images.shape[2:])
    return down.T @ images @ across


@cache
def _area_weights(old: int, new: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return functional.adaptive_avg_pool1d(torch.eye(old, device="cpu"), new).to(device, dtype)


def feathered(layers: Tensor) -> Tensor:
    """A photo that fades out towards an oval, so that its edges are not what a model learns."""
    height, width = layers.shape[2:]
    x, y = centres((height, width), 1, layers)
    radii = torch.hypot(x * (2 / width), y * (2 / height))
    return layers * ((uniform(layers, 0.95, 1.2, 1, 1, 1) - radii) * uniform(layers, 3, 12, 1, 1, 1)).clamp(0, 1)


def fragments(layers: Tensor, side: int, zoom: float) -> Tensor:
    """Square pieces of each object, rotated and strewn over a scene of `side` pixels. `zoom` enlarges them."""
    x, y = centres((side, side), 1, layers)
    places = torch.complex(*torch.broadcast_tensors(x, y)) * (uniform(layers, 0, math.tau, 1, 1) * 1j).exp()
    places = torch.view_as_real(places) / (zoom * _FRAGMENT * max(layers.shape[2:])) + uniform(layers, 0, 1, 1, 1, 2)
    corners = places.floor()
    tiles = corners.int() % _TILES
    tiles = (tiles[..., 0] * _TILES + tiles[..., 1]).long().flatten(1).unsqueeze(2).expand(-1, -1, 2)
    # A tile shows a piece from the object's middle, or one from far outside it, which is empty.
    sources = uniform(layers, -0.5, 0.5, _TILES**2, 2) + 4 * ~chance(layers, _STREWN, _TILES**2, 1)
    grid = sources.gather(1, tiles).view_as(places) + _FRAGMENT * (2 * (places - corners) - 1)
    return functional.grid_sample(layers, grid, align_corners=False)


def _roughness(x: Tensor, canvas: Tensor) -> Tensor:
    """The median distance of each rim from its canvas, (B, 1, 1, 1)."""
    return rim(x - canvas).abs().amax(1).median(1).values.view(-1, 1, 1, 1)
