"""The scale at which a detector works, and images and objects brought to it."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from capsnet.data.limits import MAX_PIXELS
from capsnet.data.preprocess.resampling import taps
from capsnet.data.store import Array, new_store
from capsnet.data.targets.boxes import KEYPOINTS
from capsnet.errors import CapsnetError
from capsnet.models.detection.base import OBJECT_SIZE, DetectorOptions, enhanced
from capsnet.nn.geometric.trunk import COARSEST
from capsnet.ops import resizing

OVERSAMPLING = 1.5  # the option `zoom` is this much finer than the model's scale, or rotating a crop would blur it
LEARNT = (0.25, 2.8)  # the sizes that one level learns, over the usual size
_RANGE_OF_ONE_LEVEL, _MOST_LEVELS = 4, 6

Points = TypeVar("Points", complex, Array)
Rows = TypeVar("Rows", Array, Tensor)


def choose_scale(sizes: Array, weights: Array | None = None) -> tuple[float, int]:
    """The options `zoom` and `levels`, for objects whose longer sides are `sizes`.

    One level serves while four in five objects are within a few times of each other's size. The next is half as large.
    """
    small, usual, large = np.quantile(sizes.clip(min=1), [0.1, 0.5, 0.9], method="inverted_cdf", weights=weights)
    if large < _RANGE_OF_ONE_LEVEL * small:
        return OVERSAMPLING * OBJECT_SIZE / float(usual), 1
    levels = min(math.ceil(math.log2(large / small)), _MOST_LEVELS)
    return OVERSAMPLING * OBJECT_SIZE * 2 ** ((levels - 1) / 2) / math.sqrt(small * large), levels


def scale_of(options: DetectorOptions) -> float:
    """The model's pixels for each of an image's own, at the first level."""
    return options.zoom / OVERSAMPLING


def level_of(sizes: Array, levels: int) -> Array:
    """The level at which objects of these sizes, in the first level's pixels, are nearest to the usual size."""
    return np.log2(np.maximum(sizes, 1) / OBJECT_SIZE).round().clip(0, levels - 1)


def check_enlargement(name: str, pixels: int, zoom: float) -> None:
    if zoom > 1 and pixels * zoom**2 > 4 * MAX_PIXELS:
        raise CapsnetError(
            f"The objects are so small that {name} would be enlarged {zoom:.1f} times, to {pixels * zoom**2:,.0f} "
            "pixels. Check the labels' units with `capsnet inspect`, or cut the image into smaller ones."
        )


def as_tensor(image: Image.Image) -> Tensor:
    """(C, H, W), in 0..1."""
    return as_bytes(image).permute(2, 0, 1) / 255


def as_bytes(image: Image.Image | Array) -> Tensor:
    """(H, W, C), from an image or from its bytes (C, H, W)."""
    values = image.transpose(1, 2, 0) if isinstance(image, np.ndarray) else np.atleast_3d(np.array(image))
    return torch.from_numpy(np.require(values, requirements=("C", "W")))


def scaled_size(size: Sequence[int], scale: float) -> tuple[int, int]:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resized(image: Image.Image, scale: float) -> Image.Image:
    return image.resize(scaled_size(image.size, scale), Image.Resampling.BILINEAR)


def model_input(pixels: Tensor, size: Sequence[int], box: Sequence[int] | None = None) -> Tensor:
    """Bytes (H, W, C) at this width and height, as (C, H, W) in 0..1. Only a `box` of that is worked out."""
    height, width = pixels.shape[:2]
    left, top, right, bottom = box or (0, 0, *size)
    down = resizing.Filter(*(each[top:bottom] for each in _filter(height, size[1])))
    across = resizing.Filter(*(each[left:right] for each in _filter(width, size[0])))
    return resizing.resized(pixels, down, across).permute(2, 0, 1)


@lru_cache(maxsize=256)
def _filter(old: int, new: int) -> resizing.Filter:
    return resizing.Filter(*(torch.from_numpy(each.T.copy()) for each in taps(old, new, old / new)[:2]))


def rescaled(rows: Rows, source: Sequence[int], target: Sequence[int]) -> Rows:
    """The objects of an image whose (width, height) was `source`, and is now `target` in the same proportions."""
    if not isinstance(rows, Tensor):
        return rescaled(torch.from_numpy(np.array(rows, float)), source, target).numpy()
    across, down = target[0] / source[0], target[1] / source[1]
    point: list[float] = [across * across, down * down]
    area = across * down
    squares = [*point, 1, area, area, 1, 1, *point * ((rows.shape[1] - KEYPOINTS) // 2)]
    return rows * torch.tensor(squares, dtype=rows.dtype).sqrt()  # an export can take the root of a tensor only


class Warp(NamedTuple):
    """An affine map of points x + iy. For one point, Python's complex numbers are far quicker than small arrays."""

    right: complex  # where a step along x leads
    down: complex
    origin: complex = 0j

    def __call__(self, points: Points) -> Points:
        return self.right * points.real + self.down * points.imag + self.origin

    @property
    def area(self) -> float:
        """What a unit of area becomes; negative in a mirror."""
        return (self.right.conjugate() * self.down).imag

    def step(self, vector: complex) -> complex:
        return self.right * vector.real + self.down * vector.imag

    def times(self, factor: complex) -> Self:
        """Followed by a rotation and a zoom about the origin."""
        return type(self)(self.right * factor, self.down * factor, self.origin * factor)

    def taking(self, source: complex, target: complex) -> Self:
        """Shifted, so that it takes `source` to `target`."""
        return type(self)(self.right, self.down, target - self.step(source))

    def applied(self, image: Image.Image, size: tuple[int, int], fill: int = 0) -> Image.Image:
        """The window of `size` at the origin, once the image is moved. Only the pixels under it are read."""
        (right, down, origin), area = self, self.area
        a, b, d, e = down.imag / area, -down.real / area, -right.imag / area, right.real / area
        inverse = a, b, -a * origin.real - b * origin.imag, d, e, -d * origin.real - e * origin.imag
        colour = (fill,) * len(image.mode)
        return image.transform(size, Image.Transform.AFFINE, inverse, Image.Resampling.BILINEAR, fillcolor=colour)


class WorkingImages:
    """The training images, each decoded when it is first asked for and kept at a few sizes.

    They lie end to end in one store, which is mapped from disk past `budget` bytes.

    Args:
        read: Gives an image by its number.
        sizes: Each image's own width and height.
    """

    def __init__(
        self, read: Callable[[int], Image.Image], sizes: Array, channels: int, options: DetectorOptions, budget: int
    ) -> None:
        self.read, self.sizes, self.channels, self.options = read, sizes, channels, options
        self.mode = "L" if channels == 1 else "RGBX"  # which Pillow reads in place
        self.zoom = min(1.0, scale_of(options) * max(OVERSAMPLING, 1.25 * options.detail))
        halves = 0.5 ** np.arange(options.levels + options.detail)
        self.kept = np.maximum(1, np.rint(sizes[:, None] * self.zoom * halves[:, None])).astype(np.int64)
        areas = self.kept.prod(2)
        self.starts = areas.cumsum().reshape(areas.shape) - areas
        self.store = new_store((int(areas.sum()), len(self.mode)), np.uint8, budget)
        self.is_read = np.zeros(len(sizes), bool)

    def warped(self, index: int, warp: Warp, size: tuple[int, int]) -> Image.Image:
        """As `warp` moves the image's own pixels, from the size at which that does not alias. Beyond it is grey."""
        if not self.is_read[index]:
            self._keep(index)
        sparseness = self.zoom / math.sqrt(abs(warp.area))
        halvings = min(max(0, int(math.log2(sparseness / 1.1))), self.kept.shape[1] - 1)
        (width, height), start = self.kept[index, halvings].tolist(), int(self.starts[index, halvings])
        # A map lasts only as long as this call, so resident memory stays flat.
        pixels = self.store.array[start : start + width * height]
        image = Image.frombuffer(self.mode, (width, height), pixels, "raw", self.mode, 0, 1)
        own_width, own_height = self.sizes[index].tolist()
        warp = Warp(warp.right * own_width / width, warp.down * own_height / height, warp.origin)
        return warp.applied(image, size, 128)

    def _keep(self, index: int) -> None:
        image, step = self.read(index), max(1, round(COARSEST * self.zoom / scale_of(self.options)))
        for size, start in zip(self.kept[index].tolist(), self.starts[index].tolist(), strict=True):
            kept = image = image.resize(size, Image.Resampling.BILINEAR)
            if self.options.contrast != 1:
                x = enhanced(as_tensor(image)[None], self.options.contrast, step)[0]
                kept = Image.fromarray((255 * x).round().byte().permute(1, 2, 0).squeeze(2).numpy())
            self.store.write(start, np.asarray(kept.convert(self.mode)).reshape(-1, len(self.mode)))
        self.is_read[index] = True
