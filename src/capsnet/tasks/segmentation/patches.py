"""Training patches, as a function of a seed alone: rotated, zoomed, bent, mirrored and relit, with their masks."""

import math
import weakref
from contextlib import ExitStack
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from capsnet.data import Samples
from capsnet.data.limits import temporary_folder
from capsnet.data.preprocess.augmentation import Augmentation
from capsnet.data.store import Array
from capsnet.data.targets.masks import IGNORED
from capsnet.errors import CapsnetError
from capsnet.models import Batch, Segmenter
from capsnet.models.base import to_device
from capsnet.tasks.segmentation.cases import masks_of, nearest, prepared, read_case

ON_A_CLASS = 1 / 3  # the share of patches that are put on a class, with every class as likely as the others
_PLACES = 200  # that are remembered of each class in each case
_UNWARPED = 0.3  # the share of patches that keep their sharp pixels
_BEND = 0.12  # the deviation of the elastic deformation, as a share of the patch, at a zoom of 100%
_KNOTS = 4  # along each axis of a patch. Pixels between them move linearly


class _Case(NamedTuple):
    values: Array  # (C, ...), float16
    indices: Array
    places: dict[int, Array]


class PatchSampler:
    """Holds the cases at the model's spacing: in memory up to `budget` bytes, and the rest on disk.

    The host only cuts out a window for each patch. The model's device warps and relights it.
    """

    def __init__(self, model: Segmenter, train: Samples, augmentation: Augmentation, budget: int) -> None:
        if augmentation.shift or augmentation.erase:
            raise CapsnetError("Segmentation trains on whole patches from anywhere. Leave --shift and --erase out.")
        self.augmentation, self.patch = augmentation, np.array(model.options.patch or model.input_shape[1:])
        self.spacing, self.cases = np.array(model.options.spacing or [1] * model.rank), list[_Case]()
        stack, folder = ExitStack(), None
        weakref.finalize(self, stack.close)
        for index in range(len(train)):
            scaled = prepared(model, read_case(train, index), train.preprocessing, train.names[index])
            values = scaled.clamp(-1e4, 1e4).half().numpy()
            arrays = [values, nearest(masks_of(train).indices(index), values.shape[1:])]
            places = _places(arrays[1])
            if (budget := budget - sum(array.nbytes for array in arrays)) < 0:
                folder = folder or stack.enter_context(temporary_folder())
                for number, path in enumerate(folder / f"{index}-{part}.npy" for part in ("values", "indices")):
                    np.save(path, arrays[number])
                    arrays[number] = np.load(path, "r")
            self.cases.append(_Case(arrays[0], arrays[1], places))
        labels = sorted({label for case in self.cases for label in case.places})
        self.holders = {label: [case for case in self.cases if label in case.places] for label in labels}
        steps = [np.linspace(-0.5, 0.5, _KNOTS) * (side - 1) for side in self.patch]
        self.knots, self.device = np.stack(np.meshgrid(*steps, indexing="ij"), -1), model.input_mean.device

    def __call__(self, seed: int, size: int, part: slice = slice(None)) -> Batch:
        patches = [self._patch(np.random.default_rng([seed, number])) for number in range(size)[part]]
        x, target = map(torch.stack, zip(*patches, strict=True))
        return Batch(x=x, target=target, clean=x)

    def _patch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        case, centre = self._place(rng)
        knots = self._warp(rng) + centre
        flat, size = knots.reshape(-1, len(centre)), np.array(case.indices.shape)
        first = np.clip(np.floor(flat.min(0)).astype(int), 0, size - 1)
        last = np.clip(flat.max(0).astype(int) + 2, first + 1, size)
        window = tuple(map(slice, first, last))
        coarse = np.moveaxis((2 * (knots - first) + 1) / (last - first) - 1, -1, 0)[::-1]
        grid = self._enlarged(coarse, self.patch.tolist()).movedim(0, -1)[None]
        values = self._relit(self._on_device(np.array(case.values[:, *window])), rng)
        labels = self._on_device(case.indices[window] + np.uint8(1))  # ignored wraps to 0, as outside is
        x = functional.grid_sample(values[None], grid, align_corners=False)[0]
        return x, functional.grid_sample(labels[None, None], grid, "nearest", align_corners=False)[0, 0].long() - 1

    def _place(self, rng: np.random.Generator) -> tuple[_Case, Array]:
        """A case, and the centre of a patch that lies within it or nearly so, on whole pixels."""
        if self.holders and rng.random() < ON_A_CLASS:
            label = list(self.holders)[rng.integers(len(self.holders))]
            case = self.holders[label][rng.integers(len(self.holders[label]))]
            start = rng.choice(case.places[label]) - rng.uniform(0.2, 0.8, len(self.patch)) * self.patch
        else:
            case = self.cases[rng.integers(len(self.cases))]
            start = rng.random(len(self.patch)) * case.indices.shape - self.patch / 2
        room, slack = case.indices.shape - self.patch, rng.uniform(-1, 1, len(self.patch)) * self.patch / 12
        start = np.clip(start, np.minimum(room, 0), np.maximum(room, 0)) + slack
        return case, np.rint(start) + (self.patch - 1) / 2

    def _warp(self, rng: np.random.Generator) -> Array:
        """Each knot's offset from the centre. Rotations are in millimetres, and leave out an axis of thick slices."""
        changes, rank = self.augmentation, len(self.patch)
        matrix = np.diag([1.0] * (rank - 1) + [-1 if changes.mirror and rng.random() < 0.5 else 1])
        if rng.random() < _UNWARPED:
            return self.knots @ matrix
        is_fine = (self.spacing < 3 * self.spacing.min()) & (self.patch > 1)
        for a, b in combinations(np.flatnonzero(is_fine), 2):
            radians, rotation = math.radians(rng.uniform(-1, 1) * changes.rotate), np.eye(rank)
            cos, sin = np.cos(radians), np.sin(radians)
            rotation[[a, a, b, b], [a, b, a, b]] = cos, -sin, sin, cos
            matrix = matrix @ rotation
        matrix = (
            self.spacing[:, None] * matrix / self.spacing * (1 + changes.zoom) ** (rng.uniform(-1, 1, rank) * is_fine)
        )
        return self.knots @ matrix + rng.normal(0, _BEND * changes.zoom, self.knots.shape) * self.patch * is_fine

    def _relit(self, values: Tensor, rng: np.random.Generator) -> Tensor:
        """Contrast and brightness, which also drift across the patch as they do in a scanner or a microscope."""
        if not (strength := self.augmentation.contrast):
            return values
        shape = (2, *[3] * len(self.patch))
        changes = rng.uniform(-strength, strength, (2, *[1] * len(self.patch))) + rng.normal(0, strength / 3, shape)
        gain, offset = self._enlarged(changes, list(values.shape[1:]))
        return torch.addcmul(offset + values, values, gain)

    def _enlarged(self, coarse: Array, size: list[int]) -> Tensor:
        mode = "bilinear" if len(size) == 2 else "trilinear"
        return functional.interpolate(self._on_device(np.array(coarse))[None], size, mode=mode, align_corners=True)[0]

    def _on_device(self, values: Array) -> Tensor:
        values = values.astype(np.float32) if values.dtype == np.float64 else values
        return to_device(torch.from_numpy(values), self.device).float()


def _places(indices: Array) -> dict[int, Array]:
    """Some places (n, axes) of each class but the background."""
    flat, places = indices.ravel(), {}
    for label in set(np.unique(flat).tolist()) - {0, IGNORED}:
        found = np.flatnonzero(flat == label)
        chosen = np.random.default_rng(0).choice(found, min(len(found), _PLACES), replace=False)
        places[label] = np.stack(np.unravel_index(chosen, indices.shape), 1)
    return places
