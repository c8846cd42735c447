"""Listing the objects that a pose model finds in images of any size, in the pixels of the originals."""

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.models.pose import VotingPose
from capsnet.models.pose.objects import Objects
from capsnet.nn import CapsuleOutput
from capsnet.tasks.base import TrainedModel
from capsnet.tasks.classification.search import Edit, Search, Size, edit_for, picture_placements
from capsnet.tasks.forward import Inputs, Progress, batch_size

Trained = TypeVar("Trained", bound=TrainedModel)

MIN_SCORE = 0.5

_MOST_SIDES, _MOST_PIXELS = 32, 4096  # along the side of an image as it is searched


class Found(NamedTuple):
    """Neighbouring inputs of one size."""

    rows: list[int]
    x: Tensor  # as the model was shown them
    objects: Objects


class ObjectSearch(Search):
    """Each image is shown once, in its own proportions, and the model searches the sizes."""

    model: VotingPose

    def __init__(self, trained: TrainedModel, inputs: Inputs, edit: Edit | None) -> None:
        super().__init__(trained, lambda preprocessing: inputs.read(preprocessing, edit), closer=False)
        self.preprocessing, self.inputs, self.edit = trained.preprocessing, inputs, edit

    def each(self, progress: Progress | None = None) -> Iterator[Found]:
        for original, run in groupby(enumerate(self.samples.original_sizes.tolist()), lambda row: tuple(row[1])):
            rows, size = [row for row, _ in run], self._size_for(original)
            most = max(1, batch_size(self.model) * math.prod(self.samples.shape[1:]) // math.prod(size))
            most = 1 if self._may_be_a_crop(size) else most
            for start in range(0, len(rows), most):
                yield (found := self._find(rows[start : start + most], size))
                if progress:
                    progress("Scoring", found.rows[-1] + 1, len(self.samples))

    def best_look(self, index: int) -> tuple[Tensor, CapsuleOutput]:
        found = self._find([index], self._size_for(tuple(self.samples.original_sizes[index].tolist())))
        return found.x, output_of(self.model, found.objects)

    def _size_for(self, original: Size) -> Size:
        """A pixel is as in training, unless the image would then be smaller than the model's input, or vast."""
        own, source = self.preprocessing.shape[1:], self.preprocessing.source_shape
        if original == own or self.preprocessing.pads(original):
            return own
        natural = np.multiply(original, 1 if source is None else np.divide(own, source[1:]))
        most = min(_MOST_SIDES * max(own), _MOST_PIXELS)
        zoom = min(max(1, (own / natural).min()), most / math.sqrt(natural.prod()), 4 * most / natural.max())
        return tuple(max(1, round(side * zoom)) for side in natural)

    def _may_be_a_crop(self, size: Size) -> bool:
        return self.preprocessing.source_shape is None and size != self.samples.shape[1:]

    @torch.no_grad()
    def _find(self, rows: list[int], size: Size) -> Found:
        def search(x: Tensor) -> Found:
            x = x.to(self.model.input_mean)
            return Found(rows, x, self.model.eval().search(self.model.standardised(x))[0])

        found = search(self._read(rows, size))
        if not self._may_be_a_crop(size) or (found.objects.scores().amax(2) >= MIN_SCORE).sum() > 1:
            return found
        # Training images of many sizes were stretched to one, so one more like them is best known that way.
        return max(search(self.samples.take(rows)), found, key=lambda one: float(one.objects.scores().max()))

    def _read(self, rows: list[int], size: Size) -> Tensor:
        if size == self.samples.shape[1:]:
            return self.samples.take(rows)
        shape = (self.samples.shape[0], *size)
        wanted, again = replace(self.preprocessing, shape=shape, source_shape=None), copy(self.inputs)
        again.source, again.progress = [self.samples.item(row) for row in rows], None
        try:
            return again.read(wanted, self.edit).take(range(len(rows)))
        except (CapsnetError, IndexError):  # as for a file in an archive, which is closed by now
            return self.enlarged(rows, size)


def search_for(trained: TrainedModel, inputs: Inputs, invert: bool) -> Search:
    edit = edit_for(trained, invert)
    if isinstance(trained.model, VotingPose):
        return ObjectSearch(trained, inputs, edit)
    return Search(trained, lambda preprocessing: inputs.read(preprocessing, edit))


def for_finding(trained: Trained, min_score: object = None, upright: bool = False) -> Trained:
    """Check the options that only a model that finds objects takes. With `upright`, give one that looks that way."""
    if not isinstance(trained.model, VotingPose) and (upright or min_score is not None):
        raise CapsnetError(
            f"--{'upright' if upright else 'min-score'} does not apply to the task {trained.task} with this model, "
            "which lists no objects. Leave it out, or train one with --model pose."
        )
    if min_score is not None and not (isinstance(min_score, Real) and 0 <= float(min_score) <= 1):
        raise CapsnetError(f"--min-score is {min_score!r}, but must be a number from 0 to 1.")
    if upright:
        trained = copy(trained)
        trained.model = copy(trained.model)  # which shares its weights
        trained.model.options = replace(trained.model.options, upright=True)
    return trained


def output_of(model: VotingPose, objects: Objects) -> CapsuleOutput:
    capsules = model.capsules(objects)
    return CapsuleOutput(capsules, torch.linalg.vector_norm(capsules, dim=-1))


def listed(model: VotingPose, objects: Objects, min_score: float | None) -> Tensor:
    """The image, candidate and class (N, 3) of each object, the highest score first."""
    scores = objects.scores()
    counts = (scores >= (MIN_SCORE if min_score is None else min_score)) & objects.kept.unsqueeze(-1)
    if not model.options.multi_label:
        counts &= scores.argmax(2, keepdim=True) == torch.arange(scores.shape[2], device=scores.device)
    return counts.nonzero()[scores[counts].argsort(descending=True, stable=True)]


def object_records(
    trained: TrainedModel, found: Found, original: Size, min_score: float | None
) -> list[list[dict[str, Any]]]:
    """Each image's objects, as `predict --json` prints them."""
    model, objects, size = trained.model, found.objects, found.x.shape[2:]
    images, candidates, classes = chosen = listed(model, objects, min_score).unbind(1)
    poses = objects.poses(math.log(model.side))[chosen].unsqueeze(0)
    placements = picture_placements(trained, poses, size, np.array([original]))[0]
    zoom = math.sqrt(math.prod(original) / math.prod(size))
    sides = zoom * (objects.sides + objects.frames[..., 4:])[images, candidates].exp()
    records: list[list[dict[str, Any]]] = [[] for _ in found.rows]
    columns = (values.tolist() for values in (images, classes, objects.scores()[chosen], placements, sides))
    for image, label, score, (angle, x, y, scale), (width, height) in zip(*columns, strict=True):
        pose = {"x": x, "y": y, "angle": angle, "scale": scale, "width": width, "height": height}
        records[image].append({"label": trained.classes[label], "score": score} | pose)
    return records
