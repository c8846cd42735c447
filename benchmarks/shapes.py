"""Crops of generated objects, for pretraining the detectors. Nothing in them comes from a photograph.

Each crop invents one kind of object, with an outline and a texture, and lays several of that kind on a background of
noise, edges and specks. A whole batch is drawn at once, on torch's default device. Points are complex numbers x + iy.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.models.base import Batch
from capsnet.models.detection.base import OBJECT_SIZE
from capsnet.tasks.detection.labels import OUTLINE_POINTS
from capsnet.tasks.detection.loss import filled
from capsnet.tasks.detection.sampler import SIDE

_SLOTS, _CLUTTER = 10, 8  # the most objects in a crop, and the most other things
_SKIN = 32  # pixels along an object's texture


def crops(size: int) -> Batch:
    outlines, elongations, has_front = _kinds(size)
    centres, along, across, present = _poses(elongations)
    bends = uniform(-0.3, 0.3, size, _SLOTS, 1) * chance(0.4, size, 1, 1) * (1 - 1 / elongations.unsqueeze(-1))
    bent = outlines + 1j * bends * elongations.unsqueeze(-1) * (outlines.real.square() - 1 / 8)
    polygons = centres.unsqueeze(-1) + bent.real * along.unsqueeze(-1) + bent.imag * across.unsqueeze(-1)
    masks = functional.avg_pool2d(filled(2 * torch.view_as_real(polygons), 2 * SIDE), 2) * present[..., None, None]
    ground = uniform(0.05, 0.95, size, 1, 1, 1) + 0.1 * torch.randn(size, 3, 1, 1)
    x = _background(ground)
    for mask, skin in zip(masks.unsqueeze(2).unbind(1), _skins(ground, masks, centres, along, across), strict=True):
        x = x.lerp(skin, mask)
    x = _photographed(x.lerp(ground + 0.04 * torch.randn(size, 3, 1, 1), _ellipses(size, 8, 8, 19, 1.4).amax(1, True)))
    labels = has_front.expand_as(present).float()
    rows = [centres.real, centres.imag, -along.angle().rad2deg(), along.abs(), across.abs(), labels, present.float()]
    return Batch(x=x, target=torch.stack(rows, -1), clean=x, annotations={"outlines": torch.view_as_real(polygons)})


def uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def log_uniform(low: float, high: float, *shape: int) -> Tensor:
    return uniform(math.log(low), math.log(high), *shape).exp()


def chance(share: float, *shape: int) -> Tensor:
    return torch.rand(shape) < share


def _kinds(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Outlines (B, K, V) that fill the box ±0.5 ±0.5i, how many times as long as wide they are, and if one tapers."""
    radians = torch.arange(OUTLINE_POINTS) * (math.tau / OUTLINE_POINTS)
    squareness = 2 + log_uniform(0.05, 6, size, 1, 1)
    radii = (radians.cos().abs() ** squareness + radians.sin().abs() ** squareness) ** (-1 / squareness)
    waves = torch.arange(2, 10).unsqueeze(1)
    heights = torch.randn(size, 1, 8, 2) + uniform(0, 1, size, 1, 1, 1) * torch.randn(size, _SLOTS, 8, 2)
    lobes = (heights[..., 0] / waves.T) @ (waves * radians).cos()
    lobes = lobes + chance(0.4, size, 1, 1) * (heights[..., 1] / waves.T) @ (waves * radians).sin()
    points = torch.polar(radii * (log_uniform(0.02, 0.3, size, 1, 1) * lobes).exp(), radians.expand_as(lobes))
    elongations = (torch.rand(size, 1) ** 1.3 * math.log(7)).exp()
    has_front = chance(0.6, size, 1) & (elongations > 1.4)
    step = (points.real - uniform(-0.6, 0.6, size, 1, 1)) * log_uniform(1, 10, size, 1, 1)
    taper = has_front.unsqueeze(-1) * uniform(0.15, 0.65, size, 1, 1) * step.tanh()
    corners = torch.stack([points.real, points.imag * (1 + taper)], -1)
    low, high = corners.aminmax(dim=2, keepdim=True)
    return torch.view_as_complex((corners - low) / (high - low) - 0.5), elongations, has_front


def _poses(elongations: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Centres, axes, cross axes, and which (B, K) are there. Many lie beside the one before, and few overlap much."""
    shape = (len(elongations), _SLOTS)
    lengths = OBJECT_SIZE * log_uniform(0.65, 1.5, shape[0], 1) * (0.15 * torch.randn(shape)).exp()
    along = torch.polar(lengths, uniform(0, math.tau, *shape))
    across = 1j * along * ((0.1 * torch.randn(shape)).exp() / elongations).clamp(max=1)
    centres = torch.view_as_complex(uniform(-4, SIDE + 4, *shape, 2))
    for slot in range(1, _SLOTS, 2):
        is_beside = chance(0.5, shape[0])
        turn = torch.polar(lengths[:, slot] / lengths[:, slot - 1], 0.25 * torch.randn(shape[0]))
        turn = turn * (1 - 2 * chance(0.5, shape[0]).float())
        place = centres[:, slot - 1] + uniform(-0.5, 0.5, shape[0]) * along[:, slot - 1]
        place = place + uniform(0.85, 1.5, shape[0]) * across[:, slot - 1]
        centres[:, slot] = place.where(is_beside, centres[:, slot])
        for axis in (along, across):
            axis[:, slot] = (axis[:, slot - 1] * turn).where(is_beside, axis[:, slot])
    offsets = centres.unsqueeze(1) - centres.unsqueeze(2)
    gaps = torch.hypot((offsets / along.unsqueeze(2)).real, (offsets / across.unsqueeze(2)).real)
    collides = gaps.minimum(gaps.mT) < uniform(0.6, 1.05, shape[0], 1, 1)
    present = torch.arange(_SLOTS) < uniform(-1, _SLOTS + 2, shape[0], 1)
    for slot in range(1, _SLOTS):
        present[:, slot] &= ~(collides[:, slot, :slot] & present[:, :slot]).any(1)
    return centres, along, across, present


def _noise(size: int, side: int) -> Tensor:
    """Textures (B, 3, side, side) of deviation about 1: cloudy, grainy or blotchy, and grey or coloured."""
    layers = [torch.randn(size, 3, cells, cells) for cells in (3, side // 8 + 2, side // 4, side // 2)]
    weights = functional.normalize(
        torch.rand(4, size, 1, 1, 1) ** 2 * torch.linspace(2, 0.8, 4).view(4, 1, 1, 1, 1), dim=0
    )
    noise = sum(
        w * functional.interpolate(x, (side, side), mode="bicubic") for w, x in zip(weights, layers, strict=True)
    )
    noise = torch.where(chance(0.35, size, 1, 1, 1), (4 * noise).tanh(), noise)
    return noise[:, :1].lerp(noise, torch.rand(size, 1, 1, 1) ** 3)


def _pixels() -> Tensor:
    return torch.complex(*torch.meshgrid([torch.arange(SIDE) + 0.5] * 2, indexing="xy"))


def _ellipses(size: int, count: int, shortest: float, longest: float, thinnest: float = 2) -> Tensor:
    """Masks (B, count, H, W), of which about half are empty."""
    shape = (size, count, 1, 1)
    lengths = log_uniform(shortest, longest, *shape)
    widths = (lengths / log_uniform(1, thinnest, *shape)).clamp(min=1)
    local = _pixels() - torch.view_as_complex(uniform(0, SIDE, *shape, 2))
    local = local * torch.polar(torch.ones(shape), uniform(0, math.tau, *shape))
    depths = (0.5 - torch.hypot(local.real / lengths, local.imag / widths)) * widths
    return (depths + 0.5).clamp(0, 1) * (torch.rand(shape) < uniform(-0.2, 1, size, 1, 1, 1))


def _background(ground: Tensor) -> Tensor:
    size = len(ground)
    x, strength = ground.expand(-1, -1, SIDE, SIDE), log_uniform(0.03, 0.3, size, 1, 1, 1)
    things = [_ellipses(size, _CLUTTER // 2, 130, 900, 200), _ellipses(size, _CLUTTER // 2, 2, 10)]
    for mask in torch.cat(things, 1).unsqueeze(2).unbind(1):
        x = x.lerp(ground + strength * (torch.randn(size, 1, 1, 1) + 0.4 * torch.randn(size, 3, 1, 1)), mask)
    return x + log_uniform(0.005, 0.12, size, 1, 1, 1) * _noise(size, SIDE)


def _skins(ground: Tensor, masks: Tensor, centres: Tensor, along: Tensor, across: Tensor) -> tuple[Tensor, ...]:
    """What each object shows (B, 3, H, W): the kind's texture in the object's frame, with a rim and a lit side."""
    size = len(ground)
    contrast = log_uniform(0.1, 0.7, size, 1, 1, 1)
    side = torch.where(ground.mean(1, True) + uniform(-0.4, 0.4, size, 1, 1, 1) > 0.5, -1, 1)
    colour = ground + contrast * (side * uniform(0.3, 1, size, 1, 1, 1) + 0.3 * torch.randn(size, 3, 1, 1))
    pattern = _noise(size, _SKIN)
    pattern = torch.where(chance(0.6, size, 1, 1, 1), (pattern + pattern.flip(2)) / 2**0.5, pattern)
    pattern = colour + contrast * uniform(0.05, 0.6, size, 1, 1, 1) * pattern
    local = (_pixels() - centres[..., None, None]) / along[..., None, None]
    stretch = (along / across).abs().sqrt()[..., None, None]
    grid = 1.6 * torch.stack([local.real, local.imag * stretch], -1).flatten(1, 2)
    skins = functional.grid_sample(pattern, grid, padding_mode="reflection", align_corners=False)
    skins = skins.unflatten(2, (_SLOTS, SIDE)).transpose(1, 2)
    soft = functional.avg_pool2d(masks, 5, 1, 2)
    shading = torch.stack([2 * (1 - soft), *(4 * slope for slope in torch.gradient(soft, dim=(2, 3)))], -1)
    shading = (shading * (0.4 * torch.randn(size, 1, 1, 1, 3))).sum(-1, keepdim=True).movedim(-1, 2)
    return (skins + contrast.unsqueeze(1) * (shading + 0.15 * torch.randn(size, _SLOTS, 1, 1, 1))).unbind(1)


def _photographed(x: Tensor) -> Tensor:
    """Blurred, noisy, and as often grey as not."""
    size = len(x)
    for _ in range(2):
        x = x.lerp(functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False), torch.rand(size, 1, 1, 1) ** 2)
    x = x + log_uniform(0.002, 0.04, size, 1, 1, 1) * torch.randn_like(x)
    return torch.where(chance(0.5, size, 1, 1, 1), x.mean(1, True), x).clamp(0, 1)
