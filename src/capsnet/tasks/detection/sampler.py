"""Training crops, as a function of a seed alone: rotated, zoomed, crowded, partly hidden and relit.

Points are complex numbers x + iy here. A crop's are in the model's pixels, whatever the detail of its image.
"""

import cmath
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageChops, ImageDraw, ImageFilter
from torch import Tensor
from torch.nn import functional

from capsnet.data.store import Array
from capsnet.data.targets import boxes
from capsnet.data.targets.boxes import KEYPOINTS, LABEL, SCORE, SIDES
from capsnet.models.base import Batch
from capsnet.models.detection.base import OBJECT_SIZE
from capsnet.tasks.detection.scale import LEARNT, Warp, WorkingImages, scale_of

SIDE = 80
REJECTED = -2.0  # the score of a row that is marked as not an object
_CROWD = 10  # tries at a paste
_MOST_OVERLAP = 0.25
_ROWS = 8
_OWN = (0.5, 1.9)  # the sizes, over the usual one, beyond which the next level takes over
_FAR_ZOOMS = 0.1  # the share of crops that are zoomed nearly twice as far as the rest
_STAMP, _STAMP_RADIUS = 96, 36
_SPOTS = [complex(x, y) / 9 for x in (-3, -1, 1, 3) for y in (-3, -1, 1, 3)]  # on a box
_CORNERS = [-0.5 - 0.5j, 0.5 - 0.5j, 0.5 + 0.5j, -0.5 + 0.5j]
_NO_POINTS = np.empty(0, complex)


@dataclass(frozen=True, kw_only=True)
class CropAugmentation:
    rotation: float = 180.0  # degrees either way
    mirror: bool = True
    swaps: tuple[int, ...] = ()  # the keypoint that each becomes in a mirror; by default itself
    zoom: float = 1.5  # the usual most, either way
    stretch: float = 1.15
    pastes: int = 3  # the most objects that are pasted on a crop
    crowded: float = 0.2  # the share of crops that get a crowd instead
    hidden: float = 0.4  # the share of objects that are partly covered
    clutter: float = 0.35  # the share of crops that get plain shapes and scraps of background between the objects
    light: float = 1.0  # scales every change of brightness, contrast and colour
    any_hue: bool = False  # each crop's colour channels are shuffled
    point_size: float | None = None  # in an image's own pixels, if the labels are points: no zoom changes it


class Box(NamedTuple):
    """An object, or a patch."""

    centre: complex
    along: complex  # from its back to its front
    across: complex  # from its left to its right
    label: int = 0
    score: float = 1.0
    keypoints: Array = _NO_POINTS
    outline: Array = _NO_POINTS

    @classmethod
    def at(cls, centre: complex, length: float, width: float, direction: complex) -> "Box":
        return cls(centre, length * direction, 1j * width * direction)

    @property
    def size(self) -> float:
        return max(abs(self.along), abs(self.across))

    @property
    def area(self) -> float:
        return abs(self.along * self.across)

    @property
    def bulk(self) -> float:
        """Its size, but less for a thin thing."""
        return min(self.size, 1.5 * math.sqrt(self.area))

    def point(self, local: complex) -> complex:
        """The corners are at ±0.5 ±0.5i."""
        return self.centre + local.real * self.along + local.imag * self.across

    def holds(self, point: complex) -> bool:
        offset = point - self.centre
        return abs((offset / self.along).real) < 0.5 and abs((offset / self.across).real) < 0.5

    def row(self) -> list[float]:
        angle, sides = -math.degrees(cmath.phase(self.along)) % 360, [abs(self.along), abs(self.across)]
        return [self.centre.real, self.centre.imag, angle, *sides, self.label, self.score]


class CropSampler:
    """Draws batches of crops. A batch reads one image for each of its crops, and they lend each other objects.

    Beside "trust", a batch has these annotations for a decoder: "fine", the crops in its detail; "keypoints"
    (B, N, P, 2), with whether each is "seen"; and "outlines" (B, N, V, 2).

    Args:
        objects: Each image's rows, in its own pixels. One with a lower score is drawn less often.
        outlines: Each image's outlines as points (K, V), if there are any.
        trust: For each image, how sure it is that what has no row is background. By default it is 1.
    """

    def __init__(
        self,
        images: WorkingImages,
        objects: Sequence[Array],
        augmentation: CropAugmentation,
        outlines: Sequence[Array] | None = None,
        trust: Array | None = None,
    ) -> None:
        self.trust = np.ones(len(objects)) if trust is None else trust
        self.images, self.objects, self.outlines = images, objects, outlines
        self.options, self.augmentation = images.options, augmentation
        labels = [rows[:, LABEL].astype(int) for rows in objects]
        rarity = np.bincount(np.concatenate(labels)).clip(min=1) ** -0.7  # each class counts in the score alike
        weights = [np.where(rows[:, SCORE] == REJECTED, 1, rows[:, SCORE].clip(min=0)) for rows in objects]
        self.odds = [rarity[own] * weight for own, weight in zip(labels, weights, strict=True)]
        totals = np.array([odds.sum() for odds in self.odds])
        self.chances = (totals / totals.sum() + 1 / len(totals)).cumsum().tolist()
        sizes = zip(objects, self.odds, images.sizes, strict=True)
        self.paste_odds = [odds * _is_whole(rows, size) for rows, odds, size in sizes]

    def __call__(self, seed: int, size: int, part: slice = slice(None)) -> Batch:
        rng = Random(seed)
        sources = rng.choices(range(len(self.objects)), cum_weights=self.chances, k=size)
        seeds = [rng.getrandbits(32) for _ in sources]
        crops = [
            _Crop(self, sources, index, Random(own)) for index, own in zip(sources[part], seeds[part], strict=True)
        ]
        pixels = np.stack([np.atleast_3d(np.asarray(crop.image))[..., : self.images.channels] for crop in crops])
        if self.augmentation.any_hue:
            pixels = np.stack([own[..., crop.rng.sample(range(3), 3)] for own, crop in zip(pixels, crops, strict=True)])
        fine = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255
        fine = _relit(fine, self.augmentation.light, torch.Generator().manual_seed(seed), size, part)
        x = fine if self.options.detail == 1 else functional.avg_pool2d(fine, self.options.detail)
        rows, known = self._labels(crops)
        known["trust"] = np.stack([np.asarray(crop.trust) for crop in crops])[:, None]
        annotations = {name: torch.from_numpy(values).float() for name, values in known.items()}
        return Batch(x=x, target=torch.from_numpy(rows).float(), clean=x, annotations=annotations | {"fine": fine})

    def box(self, index: int, number: int) -> Box:
        row = self.objects[index][number]
        x, y, angle, length, width, label, score = row[:KEYPOINTS].tolist()
        direction, keypoints = cmath.rect(1, -math.radians(angle)), row[KEYPOINTS::2] + 1j * row[KEYPOINTS + 1 :: 2]
        along, across = max(length, 0.1) * direction, max(width, 0.1) * 1j * direction
        outline = self.outlines[index][number] if self.outlines else _NO_POINTS
        return Box(complex(x, y), along, across, int(label), score, keypoints, outline)

    def moved(self, box: Box, warp: Warp) -> Box:
        """The axis follows its pixels. An object without one gets the upright box of its ellipse."""
        along, across, symmetries = warp.step(box.along), warp.step(box.across), self.options.symmetries
        if self.augmentation.point_size and box.score > 0:
            along = self.augmentation.point_size * scale_of(self.options)
            across = 1j * along
        elif symmetries[box.label] if symmetries else self.options.symmetry:
            across = 1j * along * abs((across / along).imag)
        else:
            along, across = math.hypot(along.real, across.real), 1j * math.hypot(along.imag, across.imag)
        keypoints, outline = (warp(points) if len(points) else points for points in (box.keypoints, box.outline))
        if warp.area < 0 and self.augmentation.swaps:
            keypoints = keypoints[list(self.augmentation.swaps)]
        return Box(warp(box.centre), along, across, box.label, box.score, keypoints, outline)

    def _labels(self, crops: list["_Crop"]) -> tuple[Array, dict[str, Array]]:
        """The rows, and what a decoder learns, padded to one of a few counts, since a card keeps a graph for each."""
        shape = (len(crops), _ROWS * math.ceil(max(1, *(len(crop.objects) for crop in crops)) / _ROWS))
        rows = np.tile([SIDE / 2, SIDE / 2, 0, OBJECT_SIZE, OBJECT_SIZE, 0, 0], (*shape, 1))
        keypoints = np.full((*shape, self.options.keypoints), np.nan, complex)
        outlines = np.full((*shape, self.outlines[0].shape[1] if self.outlines else 0), np.nan, complex)
        seen = np.zeros(keypoints.shape)
        for index, crop in enumerate(crops):
            for number, box in enumerate(crop.objects):
                rows[index, number], keypoints[index, number] = box.row(), box.keypoints
                outlines[index, number], seen[index, number] = box.outline, crop.seen[number]
        if not self.options.decoder:
            return np.concatenate([rows, keypoints.view(float)], -1), {}
        known = {"keypoints": keypoints[..., None].view(float), "outlines": outlines[..., None].view(float)}
        return rows, {name: values for name, values in (known | {"seen": seen}).items() if values.size}


class _Crop:
    """One crop of the image `index`, with what the other `sources` lend it.

    Attributes:
        objects: Those that are to be found.
        seen: For each of them, which keypoints nothing was laid over.
        trust: Whether it is sure, at each pixel, that no label is missing.
    """

    def __init__(self, sampler: CropSampler, sources: list[int], index: int, rng: Random) -> None:
        self.sampler, self.sources, self.rng = sampler, sources, rng
        self.changes, self.detail, self.scale = sampler.augmentation, sampler.options.detail, scale_of(sampler.options)
        (warp, level), self.trust = self._view(index), Image.new("F", (SIDE, SIDE), float(sampler.trust[index]))
        self.image = sampler.images.warped(index, warp.times(self.detail), (SIDE * self.detail,) * 2)
        self.objects = list(self._objects_in(index, warp, level))
        self.seen = [np.isfinite(box.keypoints) for box in self.objects]
        if not self.objects and rng.random() < self.changes.clutter:  # background unlike any in the images
            zoom, middle = math.exp(rng.uniform(-0.3, 1)), complex(SIDE, SIDE) / 2
            if scrap := self._background(middle, SIDE, zoom):
                self.image = sampler.images.warped(scrap[0], scrap[1].times(self.detail), self.image.size)
            self.image = ImageChops.invert(self.image) if rng.random() < 0.5 else self.image
        background = np.sort(np.asarray(self.image.resize((9, 9), 0)).reshape(81, -1), 0)[40].tolist()
        for _ in range(rng.randint(1, 3) if rng.random() < self.changes.clutter else 0):
            self._litter()
        crowded = rng.random() < self.changes.crowded
        for _ in range(_CROWD if crowded else rng.randint(0, self.changes.pastes)):
            self._paste(crowded)
        for box in self.objects:
            if rng.random() < self.changes.hidden:
                place = box.point(complex(rng.uniform(-0.5, 0.5), rng.uniform(-0.3, 0.3)))
                self._cover(place, box.bulk, background)
        for _ in range(rng.randrange(3) if self.changes.hidden else 0):  # or a cover would give an object away
            self._cover(self._place(0) * SIDE, OBJECT_SIZE * rng.uniform(0.7, 2), background)

    def _view(self, index: int) -> tuple[Warp, int]:
        """Of an object, at the level that answers for it, or of any place."""
        rng, odds, (width, height) = self.rng, self.sampler.odds[index], self.sampler.images.sizes[index].tolist()
        if rng.random() < 0.5 and odds.any():
            box = self.sampler.box(index, self._drawn(odds))
            place, level = box.centre, self._level(box)
        else:
            place = complex(width * rng.random(), height * rng.random())
            level = rng.randrange(self.sampler.options.levels)
        return self._linear(level).taking(place, self._place(0.2) * SIDE), level

    def _objects_in(self, index: int, warp: Warp, level: int) -> Iterator[Box]:
        """One that is far too large or small for this level is another level's, and background here."""
        rows, middle = self.sampler.objects[index], complex(SIDE, SIDE) / 2
        offsets, zoom = warp(rows[:, 0] + 1j * rows[:, 1]) - middle, math.sqrt(abs(warp.area))
        sizes, levels = rows[:, SIDES].max(1), self.sampler.options.levels
        least, most = _OWN[0] if level else LEARNT[0], _OWN[1] if level < levels - 1 else LEARNT[1]
        for number in np.flatnonzero(np.maximum(abs(offsets.real), abs(offsets.imag)) < (SIDE + zoom * sizes) / 2):
            box = self.sampler.moved(self.sampler.box(index, int(number)), warp)
            size, has_level = box.size / OBJECT_SIZE, levels > 1 and _is_learnt(sizes[number] * self.scale, levels)
            if box.score > 0 and least < size < most:
                yield box
            elif box.score < 0 or not has_level or least / 1.3 < size < 1.3 * most:
                corners = [(z.real, z.imag) for z in map(box.point, _CORNERS)]
                ImageDraw.Draw(self.trust).polygon(corners, int(box.score == REJECTED))

    def _paste(self, crowded: bool) -> None:
        """Add a labelled object, often beside another. Some pastes are of bare background, so a seam tells nothing."""
        rng, sampler, index = self.rng, self.sampler, self.rng.choice(self.sources)
        if not sampler.paste_odds[index].any():
            return
        source = sampler.box(index, self._drawn(sampler.paste_odds[index]))
        warp, target = self._linear(self._level(source)), self._place(0.1) * SIDE
        if self.objects and (crowded or rng.random() < 0.4):
            beside, gap = rng.choice(self.objects), rng.uniform(0.9, 1.4)
            if self.changes.rotation == 180 and rng.random() < 0.6:  # neighbours often lie side by side
                radians = cmath.phase(beside.along / warp.step(source.along)) + math.pi * rng.randrange(2)
                warp = warp.times(cmath.rect(1, rng.gauss(radians, 0.2)))
                target = beside.point(gap * complex(rng.uniform(-0.5, 0.5), rng.choice((-1, 1))))
            else:
                way, wider = self._direction(), (abs(beside.along / beside.across) + 1) / 4
                target = beside.point(complex(gap * way.real, (gap + wider) * way.imag))
        if not (0 < target.real < SIDE and 0 < target.imag < SIDE):
            return
        warp = warp.taking(source.centre, target)
        box = sampler.moved(source, warp)
        most = 2 * _MOST_OVERLAP if sampler.options.outlines == "overlapping" else _MOST_OVERLAP
        if not _is_learnt(box.size) or any(_overlap(box, other) > most for other in self.objects):
            return
        is_decoy = not crowded and rng.random() < 0.3
        if patch := self._background(target, 1.5 * box.size) if is_decoy else (index, warp):
            margin = box.bulk * rng.uniform(0.05, 0.15 if crowded else 0.4)
            if len(box.outline) and np.isfinite(box.outline[0]):
                self._lay_outline(box, margin / 3, patch)
            else:
                self._lay(_around(box, margin), rng.random() < 0.4, 0.2, patch)
        if box.score > 0 and not is_decoy:
            self.objects.append(box)
            self.seen.append(np.isfinite(box.keypoints))

    def _litter(self) -> None:
        """Add what a few images lack: things that are no object. A blob or a bar, alone or in a row."""
        rng, direction, place = self.rng, self._direction(), self._place(0) * SIDE
        length = OBJECT_SIZE * math.exp(rng.uniform(-1.2, 0.6)) + 1
        width, is_round, feather = length * math.exp(rng.uniform(-2.2, 0)) + 1, rng.random() < 0.6, rng.randint(1, 5)
        scrap = self._background(place, 1.3 * length, math.exp(rng.uniform(-1, 0.5))) if rng.random() < 0.5 else None
        colour = self._colour([rng.uniform(0, 255)] * len(self.image.mode), 25)
        step = 1j * direction * cmath.rect(width * rng.uniform(1.2, 2.5) + 1, rng.gauss(0, 0.4))
        for number in range(1 if rng.random() < 0.5 else rng.randint(2, 6)):
            centre = place + number * step
            if all(abs(box.centre - centre) > 0.45 * (box.size + length) for box in self.objects):
                patch = scrap and (scrap[0], scrap[1]._replace(origin=scrap[1].origin + number * step))
                self._lay(Box.at(centre, length, width, direction), is_round, feather / 10, patch or colour)

    def _cover(self, place: complex, size: float, background: list[int]) -> None:
        """Hide a part of an object of `size` behind background, or behind a flat patch of its colour or of any."""
        rng, kind, side = self.rng, self.rng.random(), size * self.rng.uniform(0.28, 0.6)
        cover = Box.at(place, side * rng.lognormvariate(0, 0.15), side * rng.lognormvariate(0, 0.15), self._direction())
        scrap = self._background(place, 1.3 * side) if kind < 0.25 else None
        colour = self._colour(background if kind < 0.8 else [rng.uniform(0, 255) for _ in background], 12)
        self._lay(cover, rng.random() < 0.7, 0.1, scrap or colour)

    def _lay(self, box: Box, is_round: bool, feather: float, patch: tuple[int, Warp] | list[int]) -> None:
        """Within the box's ellipse, or within the box with rounded corners."""
        reach = complex(math.hypot(box.along.real, box.across.real), math.hypot(box.along.imag, box.across.imag))
        corner, size = self._window(box.centre - 0.65 * reach, box.centre + 0.65 * reach)
        if min(size) > 0:
            warp = Warp(box.along, box.across).times(self.detail / 2 / _STAMP_RADIUS)
            warp = warp.taking(complex(_STAMP, _STAMP) / 2, box.centre * self.detail - corner)
            self._blend(corner, warp.applied(_stamp(is_round, feather), size), patch)
        for other, seen in zip(self.objects, self.seen, strict=True):
            if len(seen) and abs(other.centre - box.centre) < other.size + box.size:
                offsets = other.keypoints - box.centre
                seen &= np.hypot((offsets * (1 / box.along)).real, (offsets * (1 / box.across)).real) > 0.5

    def _lay_outline(self, box: Box, margin: float, patch: tuple[int, Warp]) -> None:
        """Within the outline, and a soft rim around it."""
        xs, ys, rim = box.outline.real, box.outline.imag, (margin + 2) * (1 + 1j)
        corner, size = self._window(complex(xs.min(), ys.min()) - rim, complex(xs.max(), ys.max()) + rim)
        if min(size) > 0:
            mask, points = Image.new("L", size), (box.outline * self.detail - corner - (0.5 + 0.5j)).view(float)
            ImageDraw.Draw(mask).polygon(points.tolist(), 255)
            mask = mask.filter(ImageFilter.BoxBlur(margin * self.detail))
            self._blend(corner, ImageChops.add(mask, mask, 0.8), patch)

    def _window(self, low: complex, high: complex) -> tuple[complex, tuple[int, int]]:
        """The corner and the size of the image's pixels between two points."""
        left, top = max(0, int(low.real * self.detail)), max(0, int(low.imag * self.detail))
        right, bottom = (min(self.image.width, int(end * self.detail) + 1) for end in (high.real, high.imag))
        return complex(left, top), (right - left, bottom - top)

    def _blend(self, corner: complex, mask: Image.Image, patch: tuple[int, Warp] | list[int]) -> None:
        """`patch` is a colour, or an image's number and the way from it to the crop."""
        if isinstance(patch, list):
            self.image.paste(tuple(patch), (int(corner.real), int(corner.imag)), mask)
            return
        warp = patch[1].times(self.detail)
        pixels = self.sampler.images.warped(patch[0], warp._replace(origin=warp.origin - corner), mask.size)
        self.image.paste(pixels, (int(corner.real), int(corner.imag)), mask)

    def _background(self, target: complex, side: float, zoom: float = 1.0) -> tuple[int, Warp] | None:
        """A patch for `target` from clear of the objects and the edges, if one try finds it."""
        index, place = self.rng.choice(self.sources), self._place(0.15)
        (width, height), rows = self.sampler.images.sizes[index].tolist(), self.sampler.objects[index]
        x, y = place.real * width, place.imag * height
        if (np.hypot(rows[:, 0] - x, rows[:, 1] - y) < (rows[:, SIDES].max(1) + side / zoom / self.scale) / 2).any():
            return None
        return index, self._linear().times(zoom).taking(complex(x, y), target)

    def _linear(self, level: int = 0) -> Warp:
        """A random rotation, zoom, stretch and mirror, from an image's own pixels to a level's."""
        rng, changes = self.rng, self.changes
        zoom = changes.zoom ** (rng.uniform(-1, 1) * (1.8 if rng.random() < _FAR_ZOOMS else 1)) * self.scale / 2**level
        stretch, mirror = changes.stretch ** rng.uniform(-0.5, 0.5), -1 if changes.mirror and rng.random() < 0.5 else 1
        radians = math.radians(changes.rotation) * rng.uniform(-1, 1)
        return Warp(mirror * stretch, 1j / stretch).times(cmath.rect(zoom, radians))

    def _level(self, box: Box) -> int:
        return min(max(0, round(math.log2(box.size * self.scale / OBJECT_SIZE))), self.sampler.options.levels - 1)

    def _drawn(self, odds: Array) -> int:
        totals = odds.cumsum()
        return int(totals.searchsorted(self.rng.random() * totals[-1], "right"))

    def _place(self, margin: float) -> complex:
        """In the unit square."""
        return complex(self.rng.uniform(margin, 1 - margin), self.rng.uniform(margin, 1 - margin))

    def _direction(self) -> complex:
        return cmath.rect(1, self.rng.uniform(0, math.tau))

    def _colour(self, mean: Sequence[float], deviation: float) -> list[int]:
        return [min(max(int(self.rng.gauss(value, deviation)), 0), 255) for value in mean]


def _is_learnt(size: float, levels: int = 1) -> bool:
    return LEARNT[0] < size / OBJECT_SIZE < LEARNT[1] * 2 ** (levels - 1)


def _is_whole(rows: Array, size: Array) -> Array:
    """Which objects are not cut by the image's edge."""
    corners = boxes.corners(rows)
    return np.minimum(corners, size - corners).min((1, 2)) > 1


def _overlap(first: Box, second: Box) -> float:
    """Roughly how much of the smaller lies on the larger."""
    if abs(first.centre - second.centre) > (first.size + second.size) / 2:
        return 0.0
    small, large = (first, second) if first.area < second.area else (second, first)
    return sum(large.holds(small.point(spot)) for spot in _SPOTS) / len(_SPOTS)


def _around(box: Box, margin: float) -> Box:
    """The patch that holds an object with its keypoints."""
    length, width, direction = abs(box.along) + margin, abs(box.across) + margin, box.along / abs(box.along)
    if len(box.keypoints):
        local = np.nan_to_num(box.keypoints - box.centre) / direction
        length, width = max(length, 2.2 * abs(local.real).max()), max(width, 2.2 * abs(local.imag).max())
    return Box.at(box.centre, length, width, direction)


@cache
def _stamp(is_round: bool, feather: float) -> Image.Image:
    """A disc or a rounded square, which fades over the share `feather` of its radius."""
    offsets = (np.indices((_STAMP, _STAMP)) - (_STAMP - 1) / 2) / _STAMP_RADIUS
    radii = np.linalg.norm(offsets, 2 if is_round else 4, axis=0)
    return Image.fromarray((255 * ((1 - radii) / feather + 0.5).clip(0, 1)).astype(np.uint8))


def _relit(pixels: Tensor, strength: float, generator: torch.Generator, size: int, part: slice) -> Tensor:
    """`pixels` are this part of a batch of `size`."""
    channels = pixels.shape[1]

    def normal(deviation: float, *shape: int) -> Tensor:
        return torch.randn(size, *shape, generator=generator)[part] * (deviation * strength)

    pixels = pixels.clamp_(min=1e-3).log_().mul_(normal(0.3, 1, 1, 1).exp()).exp_()
    if channels > 1:
        pixels = pixels.mean(1, keepdim=True).lerp(pixels, normal(0.25, 1, 1, 1).exp())
    pixels = pixels.mean((1, 2, 3), keepdim=True).lerp(pixels, (normal(0.25, 1, 1, 1) + 0.05).exp())
    pixels *= (normal(0.15, 1, 1, 1) + normal(0.07, channels, 1, 1)).exp()
    shade = functional.interpolate(normal(0.12, 1, 5, 5).exp(), pixels.shape[2:], mode="bilinear")
    noise = torch.addcmul(normal(0.06, 1, 1, 1), normal(0.015, 1, *pixels.shape[2:]), normal(1, 1, 1, 1))
    return torch.addcmul(noise, pixels, shade).clamp_(0, 1)
