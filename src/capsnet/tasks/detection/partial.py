"""Learning from labels that miss objects, by self-training.

Where labels are only examples, what has none counts at first as faint evidence of background. Every so often the
model searches those images: its sure answers become labels, its doubtful ones are ignored, and the rest is trusted
a little more. Nothing assumes how many objects there are, so a packed image is treated as a sparse one is.

Where nobody has said whether the labels are complete, an answer without one is only ignored, and only if it is plain:
it scores as the labelled objects do though it was trained as background, and its pixels are like theirs too.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from capsnet.data import Samples
from capsnet.data.dataset.originals import as_image, read_original
from capsnet.data.io.raw import UnreadableError
from capsnet.data.store import Array
from capsnet.data.targets import boxes
from capsnet.data.targets.boxes import ANGLE, IGNORED, KEYPOINTS, LABEL, SCORE, SIDES
from capsnet.errors import CapsnetError
from capsnet.formatting import counted
from capsnet.models.base import Batch
from capsnet.models.detection.base import OBJECT_SIZE, Detector
from capsnet.tasks.detection.labels import OUTLINE_POINTS, objects_of, outline_points
from capsnet.tasks.detection.likeness import are_alike, colour_match, colours_of, likeness_of, patches_of
from capsnet.tasks.detection.sampler import REJECTED, CropSampler
from capsnet.tasks.detection.scale import WorkingImages, rescaled, resized, scale_of
from capsnet.tasks.detection.search import find_objects

_ROUNDS = (0.1, 0.17, 0.24, 0.32, 0.4, 0.5, 0.6, 0.7, 0.8)  # the shares of a run at which partial labels are revised
_CHECKS = (0.24, 0.6)  # and other labels
_FEWEST_STEPS = 40  # before which a model's answers mean nothing
_TRUST = (0.1, 0.6)  # that what was not found is background, at the first round and at the last
_LEVELS = (0.6, 0.8)  # what answers are measured against, as the labelled objects' usual score goes from 0 to 1
_SURE, _DOUBTFUL, _PLAIN = (0.9, 0.75), 0.55, 0.9  # shares of that level; an early mistake would breed others
_LEAST_SCORE, _ZOOM, _AGREED = 0.15, 0.75, 0.25  # answers at two zooms agree within this share of their size
_ALIKE, _BONUS = 0.6, 2.0  # a correlation with the usual object counts from here, and raises a score at this rate
_OTHER_HUE = 0.7  # a distance between the marks' log colours
_FOUND_TO_MARKS = 3  # how many times as often found objects are drawn as marks, at most
_PIXELS_A_STEP = 1000  # that each search may take, at the model's scale
_TILE, _MOST_UNMARKED = 900, 16  # the longest side of a tile at that scale, and how many without a mark are learnt
_COMPARED = 300

T = TypeVar("T")


class Tile(NamedTuple):
    """An image, or a part of a large one with partial labels."""

    image: int  # among the samples, and then the unlabelled images
    box: tuple[int, ...]  # left, top, right and bottom
    complete: bool | None
    rows: Array  # its labels, with each one's outline after its keypoints


class RevisingSampler:
    """The crops of `labelled`, with what the model finds beside the labels. It is a `Reviser`.

    Attributes:
        found: For each tile that was searched, the rows that were added to its own.
    """

    def __init__(self, labelled: CropSampler, train: Samples, budget: int) -> None:
        self.labelled, self.train, self.truth, self.options = labelled, train, objects_of(train), labelled.options
        self.whole, self.images = lru_cache(2)(self._whole), labelled.images
        self.outline_start = KEYPOINTS + 2 * self.options.keypoints
        self.tiles = [tile for index in range(len(train)) for tile in self._tiles(index)]
        self.is_partial = bool(self.truth.are_partial().any())
        if self.is_partial:
            others = _spread(list(range(len(train), len(train) + len(self.truth.unlabelled))), _MOST_UNMARKED)
            tiles = self.tiles + [tile for index in others for tile in self._tiles(index)]
            unmarked = [tile for tile in tiles if tile.complete is False and not len(tile.rows)]
            self.tiles = [tile for tile in tiles if tile.complete is not False or len(tile.rows)]
            self.tiles += _spread(unmarked, _MOST_UNMARKED)
            sizes = np.array([np.subtract(tile.box[2:], tile.box[:2]) for tile in self.tiles])
            self.images = WorkingImages(self._read, sizes, self.images.channels, self.options, budget)
        self.augmentation = labelled.augmentation
        if self.is_partial and self.images.channels == 3 and len(self.truth.classes) == 1 and self.augmentation.light:
            colours = colours_of(patches_of(self.images, self._examples(list(range(len(self.tiles))))))
            if len(colours) and torch.cdist(colours, colours).max() > _OTHER_HUE:  # or the rarer hues would be lost
                self.augmentation = replace(self.augmentation, any_hue=True)
        layout = [tile[:3] for tile in self.tiles], [path.name for path in self.truth.unlabelled]
        self.identity = zlib.crc32(repr(layout).encode())
        self.revise(torch.tensor([self.identity, 0, 0, 0], dtype=torch.float64))

    def __call__(self, seed: int, size: int, part: slice = slice(None)) -> Batch:
        return self.crops(seed, size, part)

    def is_due(self, step: int, steps: int) -> bool:
        shares = _ROUNDS if self.is_partial else _CHECKS
        return step >= _FEWEST_STEPS and step in [round(share * steps) for share in shares]

    def revision(self, model: Detector, step: int, steps: int) -> Tensor:
        """Searches the next few tiles. The values are as `revise` reads them."""
        chosen, found = self._next_tiles(_PIXELS_A_STEP * steps), dict(self.found)
        searched = {number: self._search(model, number) for number in chosen}
        scores = np.concatenate([[], *(scores for scores, _ in searched.values())])
        usual = float(np.median(scores)) if len(scores) else self.usual
        level, examples = np.interp(usual, (0, 1), _LEVELS), self._examples(chosen)
        known, labels = patches_of(self.images, examples), np.array([row[LABEL] for _, row in examples])
        for number, (_, rows) in searched.items():
            if self.tiles[number].complete is None:
                rows = rows[rows[:, SCORE] >= _PLAIN * level]
                rows[:, SCORE] = IGNORED
                found[number] = rows[are_alike(patches_of(self.images, [(number, row) for row in rows]), known)]
            else:
                patches = patches_of(self.images, [(number, row) for row in rows])
                likeness, reversed_likeness = likeness_of(patches, rows, known, labels)
                evidence = rows[:, SCORE] * (1 + _BONUS * (likeness - _ALIKE).clip(min=0))
                evidence *= np.where(likeness > _ALIKE, 1, colour_match(patches, known))
                has_front = model.symmetries.cpu().numpy()[rows[:, LABEL].astype(int)] == 1
                is_reversed = has_front & (reversed_likeness > likeness)  # once learnt, a wrong head confirms itself
                rows[(evidence < _at(step / steps, _SURE) * level) | is_reversed, SCORE] = IGNORED
                found[number] = rows[evidence >= _DOUBTFUL * level]
        parts = [np.hstack([number, len(rows), rows.ravel()]) for number, rows in found.items()]
        return torch.from_numpy(np.hstack([self.identity, step / steps, usual, self.turn + len(chosen), *parts]))

    def revise(self, revision: Tensor) -> None:
        (identity, progress, self.usual, turn), values = revision[:4].tolist(), revision[4:].numpy()
        if identity != self.identity:
            raise CapsnetError(
                "The images without labels, or those marked complete, are not as when this run began. Restore them, "
                "or start again with --overwrite."
            )
        self.turn, self.found, width = int(turn), dict[int, Array](), self.tiles[0].rows.shape[1]
        while len(values):
            end = 2 + int(values[1]) * width
            self.found[int(values[0])], values = values[2:end].reshape(-1, width), values[end:]
        marks = sum(np.count_nonzero(tile.rows[:, SCORE] > 0) for tile in self.tiles)
        weight = min(1.0, _FOUND_TO_MARKS * marks / max(self._count(False), 1))
        each = [tile.rows for tile in self.tiles]
        trust = np.array([_TRUST[0] if tile.complete is False else 1.0 for tile in self.tiles])
        for number, rows in self.found.items():
            each[number] = np.vstack([rows, each[number]])  # so that a mark's trust is drawn last
            each[number][: len(rows), SCORE] = np.where(rows[:, SCORE] > 0, weight, IGNORED)
            trust[number] = max(trust[number], _at(progress, _TRUST))
        objects = [rows[:, : self.outline_start] for rows in each]
        outlines = self.labelled.outlines and [rows[:, self.outline_start :].copy().view(complex) for rows in each]
        self.crops = CropSampler(self.images, objects, self.augmentation, outlines, trust)

    def summary(self) -> list[str]:
        lines = []
        for complete in (False, None):
            images = {self.tiles[number].image for number in self.found if self.tiles[number].complete is complete}
            count = self._count(complete)
            found = f"Found {counted(count, 'unlabelled object')} in {counted(len(images), 'searched image')}"
            if images and complete is False:
                lines.append(f"{found}, and learnt from them too.")
            elif count:
                lines.append(f"{found}, and did not learn them as background. If many are unlabelled, pass --partial.")
        return lines

    def _count(self, complete: bool | None) -> int:
        own = [rows for number, rows in self.found.items() if self.tiles[number].complete is complete]
        return sum(len(rows) if complete is None else int((rows[:, SCORE] > 0).sum()) for rows in own)

    def _whole(self, index: int) -> Image.Image:
        if index < len(self.train):
            return self.labelled.images.read(index)
        return as_image(read_original(self.truth.unlabelled[index - len(self.train)], self.train.preprocessing))

    def _read(self, number: int) -> Image.Image:
        return self.whole(self.tiles[number].image).crop(self.tiles[number].box)  # type: ignore[arg-type]

    def _tiles(self, index: int) -> Iterator[Tile]:
        """They overlap, so that each object is whole in one. An unlabelled file that is no usable image has none."""
        labelled = self.labelled
        complete: bool | None = False
        rows = np.empty((0, self.outline_start + (2 * OUTLINE_POINTS if labelled.outlines else 0)))
        if index < len(self.train):
            complete, rejected = self.truth.take([index]).covered()[0]
            rejected = np.hstack([rejected, np.full((len(rejected), rows.shape[1] - LABEL), np.nan)])
            rejected[:, LABEL], rejected[:, SCORE] = 0, REJECTED
            outlines = [labelled.outlines[index].view(float)] if labelled.outlines else []
            rows = np.vstack([np.hstack([labelled.objects[index], *outlines]), rejected])
        if complete is not False:
            yield Tile(index, (0, 0, *labelled.images.sizes[index].tolist()), complete, rows)
            return
        unit = 2 ** (self.options.levels - 1) / scale_of(self.options)
        with suppress(UnreadableError):
            size = labelled.images.sizes[index].tolist() if index < len(self.train) else self.whole(index).size
            cuts = (pairwise(np.linspace(0, side, math.ceil(side / unit / _TILE) + 1)) for side in size)
            for spans in product(*cuts):
                low, high = (np.transpose(spans) + np.array([[-1], [1]]) * OBJECT_SIZE * unit).clip(0, size).astype(int)
                reach = rows[:, SIDES].max(1, keepdims=True) / 2
                own = rows[((rows[:, :ANGLE] + reach > low) & (rows[:, :ANGLE] - reach < high)).all(1)]
                own[:, :ANGLE] -= low
                own[:, KEYPOINTS:] -= np.tile(low, (own.shape[1] - KEYPOINTS) // 2)
                yield Tile(index, (*low.tolist(), *high.tolist()), False, own)

    def _next_tiles(self, pixels: float) -> list[int]:
        """In turn, as many as have about these `pixels`. An image with no label at all was meant as background."""
        tiles = enumerate(self.tiles)
        numbers = [n for n, tile in tiles if tile.complete is False or (tile.complete is None and len(tile.rows))]
        waiting = np.roll(np.array(numbers, int), -self.turn)
        areas = self.images.sizes[waiting].prod(1) * scale_of(self.options) ** 2
        return list(waiting[areas.cumsum() - areas < pixels].tolist())

    def _search(self, model: Detector, number: int) -> tuple[Array, Array]:
        """The scores that a tile's labelled objects get, and the answers that lie on no label or better answer."""
        image, labels = self._read(number), self.tiles[number].rows
        found = find_objects(model, image, _LEAST_SCORE)
        rows = found.rows
        if self.tiles[number].complete is False:  # a real object is found at the same place from farther away too
            view = resized(image, _ZOOM)
            again = rescaled(find_objects(model, view, _LEAST_SCORE).rows, view.size, image.size)
            rows[:, SCORE] = (rows[:, SCORE] + _scores_at(rows, again, _AGREED)) / 2
        if found.keypoint_scores is not None:
            rows[:, KEYPOINTS:][(found.keypoint_scores < 0.3).repeat(2, 1)] = np.nan
        if found.outlines is not None:
            rows = np.hstack([rows, outline_points(found.outlines).view(float)])
        rows = rows[np.argsort(-rows[:, SCORE], kind="stable")]
        (weaker, better), (answers, marks) = _same(rows, rows), _same(rows, labels)
        is_object = labels[marks, SCORE] > 0
        if is_object.any() and found.outlines is None:  # or the sizes would drift from round to round
            rows[:, SIDES] *= np.median(
                labels[marks, SIDES][is_object] / rows[answers, SIDES][is_object].clip(min=1), 0
            )
        others = np.delete(rows, np.append(answers, weaker[better < weaker]), 0)
        return _scores_at(labels[labels[:, SCORE] > 0], rows), others

    def _examples(self, numbers: list[int]) -> list[tuple[int, Array]]:
        """Labelled objects with their tiles' numbers: those of these tiles or, if they have none, of any."""
        labelled = [number for number, tile in enumerate(self.tiles) if (tile.rows[:, SCORE] > 0).any()]
        chosen = sorted(set(numbers) & set(labelled)) or labelled[:1]
        return _spread([(n, row) for n in chosen for row in self.tiles[n].rows if row[SCORE] > 0], _COMPARED)


def _at(progress: float, ends: tuple[float, float]) -> float:
    """Between the values for the first round and the last."""
    return float(np.interp(progress, (_ROUNDS[0], _ROUNDS[-1]), ends))


def _scores_at(rows: Array, answers: Array, reach: float = 0.5) -> Array:
    """The best score among the answers for each row's object, or 0."""
    scores, (own, answer) = np.zeros(len(rows)), _same(rows, answers, reach)
    np.maximum.at(scores, own, answers[answer, SCORE])
    return scores


def _same(first: Array, second: Array, reach: float = 0.5) -> tuple[Array, Array]:
    """The pairs of rows that stand for one object: either has its centre well within the other's ellipse."""
    i, j, _ = boxes.overlapping(first, second)
    offsets = (first[i, :ANGLE] - second[j, :ANGLE])[:, None]
    radii = [
        np.linalg.norm((offsets * boxes.directions(rows)).sum(2) / rows[:, SIDES].clip(min=1), axis=1)
        for rows in (first[i], second[j])
    ]
    is_same = np.minimum(*radii) < reach
    return i[is_same], j[is_same]


def _spread(items: list[T], most: int) -> list[T]:
    return items[:: math.ceil(len(items) / most) or 1]
