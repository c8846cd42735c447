"""The objects in an image of any size, found level by level and tile by tile so that memory stays flat.

An exported graph takes each level whole, and runs the same `at_level`, `settled` and `finished`.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise, product
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from capsnet.data.dataset.originals import as_image
from capsnet.data.store import Array
from capsnet.data.targets.boxes import ANGLE, KEYPOINTS, LABEL, LENGTH, SCORE, SIDES, WIDTH
from capsnet.models.detection.base import OBJECT_SIZE, Detector
from capsnet.nn.geometric.trunk import COARSEST
from capsnet.tasks.detection.alignment import Aligner
from capsnet.tasks.detection.edges import at_edges
from capsnet.tasks.detection.masks import shared_out, traced
from capsnet.tasks.detection.rows import Found, areas, best_first, joined, only, overlapping, taken
from capsnet.tasks.detection.scale import as_bytes, model_input, rescaled, scale_of, scaled_size

MARGIN = 80  # pixels; nothing farther from an object's centre changes the answer, so tiles agree at their seams
_SLACK = 1.2  # neighbouring levels both answer for sizes this near to their border
_LEAST_SCORE = 1e-6
_TILE = 512


class ImageObjects(NamedTuple):
    """The K objects in one image. What the model does not give is None."""

    rows: Array  # (K, 7 + 2 P)
    keypoint_scores: Array | None = None  # (K, P)
    outlines: Array | None = None  # (K,), as shapely geometries
    flipped: Array | None = None  # (K,): whether each is its template's mirror image

    def take(self, chosen: Array | slice) -> Self:
        return type(self)(self.rows[chosen], *(None if values is None else values[chosen] for values in self[1:]))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        rows, *others = zip(*parts, strict=True)
        return cls(np.concatenate(rows), *(None if each[0] is None else np.concatenate(each) for each in others))


@torch.inference_mode()
def find_objects(
    model: Detector,
    image: Image.Image | Array,
    min_score: float = 0.01,
    *,
    expected: Array | None = None,
    tile: int = _TILE,
) -> ImageObjects:
    """Those that score `min_score` or more and have their centres in the image, best first, in its own pixels.

    Args:
        image: An image, or its bytes (C, H, W).
        expected: Rows where objects may lie, as a tracker foresees them. They compete with the model's own.
        tile: About the longest side of a tile without its margins, in the model's pixels.
    """
    pixels = as_bytes(image)
    levels = [in_tiles(model, pixels, level, min_score, expected, tile) for level in range(model.options.levels)]
    return concluded(model, pixels, levels, min_score)


def concluded(model: Detector, pixels: Tensor, levels: list[Found], min_score: float) -> ImageObjects:
    """From each level's objects in an image of bytes (H, W, C), in its own pixels."""
    size = pixels.shape[1], len(pixels)
    grey = cache(lambda: as_bytes(as_image(pixels.permute(2, 0, 1).numpy()).convert("L")))
    found = settled(model, levels, size, Aligner(model), lambda scale: model_input(grey(), scaled_size(size, scale)))
    return as_arrays(model, found, size, min_score)


def level_scale(model: Detector, level: int) -> float:
    """The pixels that the model is given at this level, for each of an image's own."""
    return float(scale_of(model.options) * model.options.detail / 2**level)


def at_level(model: Detector, x: Tensor, level: int, min_score: float, expected: Tensor | None = None) -> Found:
    """The objects whose sizes belong to this level, in the pixels of x (C, H, W)."""
    options, least = model.options, max(min_score, _LEAST_SCORE)
    if options.outlines != "none":  # an outline depends on its neighbours, so those must not depend on `min_score`
        least = min(least, model.threshold)
    answer = model.answer(x[None], least, level, expected)
    found = {name: values[0].cpu() for name, values in answer._asdict().items() if values is not None}
    rows, usual = found["objects"], OBJECT_SIZE * options.detail
    wanted = rows[:, SCORE] >= least
    if level > 0:
        wanted = wanted & (rows[:, SIDES].amax(1) > usual / 2**0.5 / _SLACK)
    if level < options.levels - 1:
        wanted = wanted & (rows[:, SIDES].amax(1) < usual * 2**0.5 * _SLACK)
    return only(found, wanted, model.is_static)


def settled(
    model: Detector, levels: list[Found], size: tuple[int, int], aligner: Aligner, grey_at: Callable[[float], Tensor]
) -> Found:
    """The levels' objects merged and aligned, with their masks shared out or their boxes as the edge rule has them."""
    found = levels[0]
    for level in levels[1:]:
        found = _merged(found, level, model.is_static)
    if model.options.templates:
        found = found | aligner.aligned(found["objects"], size, grey_at)
    if "masks" in found:
        return shared_out(model, found)
    return found | {"objects": at_edges(found["objects"], size, model.options.edges, model.is_static)}


def finished(model: Detector, found: Found, min_score: float, size: tuple[int, int] | None) -> Found:
    """Those that count, best first, with the least angles that mean the same. Centres must lie within any `size`."""
    rows = found["objects"]
    angles, sides = rows[:, ANGLE, None], rows[:, SIDES]
    if model.options.edges != "whole" and model.symmetry == 2:  # the axis follows the longer side
        is_wide = rows[:, WIDTH, None] > rows[:, LENGTH, None] * (1 + 1e-4)
        angles, sides = torch.where(is_wide, angles + 90, angles), torch.where(is_wide, rows[:, [WIDTH, LENGTH]], sides)
    symmetries = model.symmetries.cpu()[rows[:, LABEL, None].long()].to(rows)
    angles = torch.where(symmetries > 0, angles % (360 / symmetries.clamp(min=1)), 0)
    wanted = rows[:, SCORE] >= max(min_score, _LEAST_SCORE)
    if size:
        places = rows[:, :ANGLE]
        wanted = wanted & (places.minimum(torch.tensor(size, dtype=rows.dtype) - places).amin(1) >= 0)
    rows = torch.cat([rows[:, :ANGLE], angles, sides, rows[:, LABEL:]], 1)
    return best_first(only(found | {"objects": rows}, wanted, model.is_static))


def as_arrays(model: Detector, found: Found, size: tuple[int, int], min_score: float) -> ImageObjects:
    """Settled objects, finished. Masks become outlines, and a box with no front becomes the box of its outline."""
    shapes = None
    if "masks" in found:
        import shapely

        from capsnet.data.targets import outlines

        shapes = traced(found.pop("masks").numpy(), found.pop("mask_to_image").numpy(), size)
        numbers = torch.from_numpy(np.flatnonzero(shapely.area(shapes) > 0))
        found = taken(found, numbers) | {"numbers": numbers}
        if len(numbers) and model.symmetry == 2:
            found["objects"][:, :LABEL] = torch.from_numpy(outlines.poses(shapes[numbers.numpy()]))
    arrays = {name: values.numpy() for name, values in finished(model, found, min_score, size).items()}
    shapes = None if shapes is None else shapes[arrays["numbers"]]
    return ImageObjects(arrays["objects"], arrays.get("keypoint_scores"), shapes, arrays.get("flipped"))


def in_tiles(
    model: Detector, pixels: Tensor, level: int, min_score: float, expected: Array | None = None, tile: int = _TILE
) -> Found:
    """One level's objects in an image of bytes (H, W, C), in its own pixels."""
    options, parts = model.options, []
    own_size, scale = (pixels.shape[1], pixels.shape[0]), level_scale(model, level)
    size, margin = scaled_size(own_size, scale), MARGIN * options.detail
    expected = None if expected is None else rescaled(expected[:, :KEYPOINTS], own_size, size)
    tiles = list(product(*(_tiles(side, tile * options.detail, options.detail) for side in size)))
    for spans in tiles:
        start, end = np.transpose(spans)
        first, last = np.maximum(start - margin, 0), np.minimum(end + margin, size)
        x = model_input(pixels, size, (*first.tolist(), *last.tolist())).to(model.input_mean)
        foreseen = None
        if expected is not None and (near := ((expected[:, :2] >= first) & (expected[:, :2] < last)).all(1)).any():
            foreseen = x.new_tensor(expected[None, near] - np.pad(first, (0, KEYPOINTS - 2)))
        part = at_level(model, x, level, min_score, foreseen)
        part["objects"] = part["objects"].double()
        if len(tiles) > 1:
            rows = part["objects"].numpy()
            rows[:, :ANGLE] += first
            rows[:, KEYPOINTS:] += np.tile(first, options.keypoints)
            centres = rows[:, :ANGLE].clip(0, np.array(size) - 1)
            part = only(part, torch.from_numpy(((centres >= start) & (centres < end)).all(1)), False)
        parts.append(part)
    found = joined(parts)
    return found | {"objects": rescaled(found["objects"], size, own_size)}


def _tiles(side: int, tile: int, detail: int) -> list[tuple[int, int]]:
    """Equal stretches of whole cells. A tile at an end has one margin only, and so may be longer."""
    count, cell = max(1, math.ceil((side - 2 * MARGIN * detail) / tile)), COARSEST * detail
    return list(pairwise([*(side * number // count // cell * cell for number in range(count)), side]))


def _merged(first: Found, second: Found, is_static: bool) -> Found:
    """The objects of two levels. Where both have found one object, the surer answer stays."""
    a, b = first["objects"], second["objects"]
    i, j, shared = overlapping(a, b, is_static)
    same, wins = 3 * shared > areas(a)[i] + areas(b)[j], a[:, SCORE][i] >= b[:, SCORE][j]
    losses = [
        torch.zeros_like(rows[:, SCORE]).scatter_add(0, own, (same & loses).to(rows))
        for rows, own, loses in ((a, i, ~wins), (b, j, wins))
    ]
    return only(joined([first, second]), torch.cat(losses) < 0.5, is_static)
