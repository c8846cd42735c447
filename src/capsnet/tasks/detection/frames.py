"""The objects in a few frames of a video, without searching the same empty background in each.

The frames' median is searched once. A frame is then searched only where it differs from that background, or where the
background holds anything like an object. Those parts of several frames go through the model as one mosaic. Where
that would save little, as when the camera moves, or where an object reaches out of its part, the whole frame is
searched.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from capsnet.data.store import Array
from capsnet.data.targets.boxes import ANGLE, KEYPOINTS, SIDES
from capsnet.models.detection.base import OBJECT_SIZE, Detector
from capsnet.nn.geometric.trunk import COARSEST
from capsnet.tasks.detection.rows import Found, taken
from capsnet.tasks.detection.scale import as_bytes, model_input, rescaled, scaled_size
from capsnet.tasks.detection.search import ImageObjects, at_level, concluded, find_objects, in_tiles, level_scale
from capsnet.tasks.mosaic import boxes_around, grown, packed

MOST_FRAMES, MOST_PIXELS = 30, 2**25  # that share a background
_FEWEST_FRAMES = 5
_CHANGE = 6 / 255  # in the mean over half a cell, beyond the whole frame's change of brightness
_FAINT = 0.6  # the share of the threshold from which something in the background may be an object in a frame
_LEAST_SCORE = 0.2
_WINDOW = 1.4  # the side of a glimpse, in its object's sizes
_MOST_SHARE = 0.5  # of a frame, that is worth cutting out
_MOSAIC = 2**18  # pixels
_GREY = 0.5  # which is what a detector sees beyond an image's edge


@torch.inference_mode()
def find_in_frames(model: Detector, images: Sequence[Array], min_score: float) -> list[ImageObjects]:
    """As `find_objects` for each of the frames (C, H, W), which have one size."""
    # Faint objects differ too little from their background, and weak answers may lie anywhere.
    if len(images) < _FEWEST_FRAMES or model.options.contrast != 1 or min_score < _LEAST_SCORE:
        return [find_objects(model, image, min_score) for image in images]
    frames = list(map(as_bytes, images))
    levels = [_Level(model, frames, level, min_score).search() for level in range(model.options.levels)]
    return [concluded(model, frame, list(own), min_score) for frame, *own in zip(frames, *levels, strict=True)]


class _Level:
    def __init__(self, model: Detector, frames: list[Tensor], level: int, min_score: float) -> None:
        self.model, self.frames, self.level, self.min_score = model, frames, level, min_score
        self.own_size = frames[0].shape[1::-1]
        self.size = scaled_size(self.own_size, level_scale(model, level))
        self.cell, self.reach = COARSEST * model.options.detail, _WINDOW / 2
        if model.decoder is not None:
            self.reach = max(self.reach, model.options.span / 2)
        self.margin = math.ceil(self.reach * OBJECT_SIZE / COARSEST)

    def search(self) -> list[Found]:
        found, waiting = dict[int, Found](), dict[int, Array]()
        for frame, boxes in self._parts():
            waiting[frame] = boxes
            if sum(map(_area, waiting.values())) >= _MOSAIC:
                found, waiting = found | self._in_mosaic(waiting), {}
        found |= self._in_mosaic(waiting) if waiting else {}
        return [
            found.get(number) or in_tiles(self.model, frame, self.level, self.min_score)
            for number, frame in enumerate(self.frames)
        ]

    def _parts(self) -> Iterator[tuple[int, Array]]:
        """The frames of which little needs a search, each with the boxes that do. These may reach past its edges."""
        chosen = np.linspace(0, len(self.frames) - 1, _FEWEST_FRAMES).round().astype(int)
        background = _median_of_five(*(self.frames[number] for number in chosen))
        changed = self._changed(background)
        if np.median(changed.mean((1, 2))) > _MOST_SHARE / 2:
            return
        rows = in_tiles(self.model, background, self.level, _FAINT * self.min_score)["objects"]
        for x, y, _, *sides in (rescaled(rows, self.own_size, self.size)[:, : SIDES.stop] / self.cell).tolist():
            top, left = (max(0, int(middle - max(sides) / 2)) for middle in (y, x))
            changed[:, top : int(y + max(sides) / 2) + 1, left : int(x + max(sides) / 2) + 1] = True
        changed[:, 0, 0] |= ~changed.any((1, 2))  # no mosaic may be empty
        for frame, near in enumerate(grown(np.pad(changed, ((0, 0), *[(self.margin, self.margin)] * 2)), self.margin)):
            boxes = (boxes_around(near) - self.margin) * self.cell
            if _area(boxes) < _MOST_SHARE * math.prod(self.size):
                yield frame, boxes

    def _changed(self, background: Tensor) -> Array:
        """Which cells (frames, rows, columns) differ from the background's."""
        size = [2 * math.ceil(side / self.cell) for side in self.size]
        means = np.stack([model_input(frame, size).numpy() for frame in (background, *self.frames)])
        differences = means[1:] - means[0]
        flicker = np.median(differences[:, :, ::3, ::3], axis=(2, 3), keepdims=True)
        halves = (abs(differences - flicker) > _CHANGE).any(1)
        halves = halves[:, ::2] | halves[:, 1::2]
        return halves[:, :, ::2] | halves[:, :, 1::2]

    def _in_mosaic(self, parts: dict[int, Array]) -> dict[int, Found]:
        """By frame. One is left out if a glimpse of one of its objects reaches into another part."""
        boxes, frames = np.concatenate(list(parts.values())), np.repeat(list(parts), list(map(len, parts.values())))
        places = packed(boxes[:, 2:] - boxes[:, :2])
        shifts = places - boxes[:, :2]
        found = at_level(self.model, self._mosaic(frames, boxes, shifts), self.level, self.min_score)
        rows = found["objects"].double().numpy()
        within = ((rows[:, None, :ANGLE] >= places) & (rows[:, None, :ANGLE] < boxes[:, 2:] + shifts)).all(2)
        part = within.argmax(1)
        rows[:, :ANGLE] -= shifts[part]
        rows[:, KEYPOINTS:] -= np.tile(shifts[part], self.model.options.keypoints)
        room = np.minimum(rows[:, :ANGLE] - boxes[part, :2], boxes[part, 2:] - rows[:, :ANGLE]).min(1)
        is_cut, owners = room < self.reach * rows[:, SIDES].max(1), np.where(within.any(1), frames[part], -1)
        found["objects"] = rescaled(torch.from_numpy(rows), self.size, self.own_size)
        whole = parts.keys() - set(owners[is_cut].tolist())
        return {frame: taken(found, torch.from_numpy(np.flatnonzero(owners == frame))) for frame in whole}

    def _mosaic(self, frames: Array, boxes: Array, shifts: Array) -> Tensor:
        width, height = (boxes[:, 2:] + shifts).max(0).tolist()
        mosaic = torch.full((height, width, self.model.channels), _GREY, device="cpu").permute(2, 0, 1)
        for frame, box, shift in zip(frames, boxes.clip(0, self.size * 2), shifts, strict=True):
            left, top, right, bottom = (box + np.tile(shift, 2)).tolist()
            mosaic[:, top:bottom, left:right] = model_input(self.frames[frame], self.size, box.tolist())
        return mosaic.to(self.model.input_mean)


def _area(boxes: Array) -> int:
    return int((boxes[:, 2:] - boxes[:, :2]).prod(1).sum())


def _median_of_five(a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor) -> Tensor:
    """`median` sorts each pixel's values by themselves, which takes fifty times as long."""
    low, high = a.minimum(b).maximum(c.minimum(d)), a.maximum(b).minimum(c.maximum(d))
    return low.minimum(high).maximum(low.maximum(high).minimum(e))
