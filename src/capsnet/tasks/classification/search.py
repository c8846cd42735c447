"""Looking for objects in images of another size than the training images, and placing them in the original.

A larger image may hold a larger object, or one of the usual size on more canvas. The pose model's framed design is
shown several magnifications, and the one with the longest capsule is kept. Its voting design searches the sizes itself
(see `finding`), and other models see the image stretched.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from capsnet.data.dataset.samples import Samples
from capsnet.data.preprocess.preprocessing import Preprocessing
from capsnet.data.store import Array
from capsnet.data.targets.transform import FIELDS, stretched
from capsnet.nn import CapsuleOutput
from capsnet.nn.geometric.poses import Placed, from_placements, to_placements
from capsnet.tasks.base import TrainedModel
from capsnet.tasks.classification.polarity import inverted
from capsnet.tasks.forward import Progress, input_batches

Size = tuple[int, ...]
Edit = Callable[[Array], Array]

_LARGEST_STEP = 1.5  # between magnifications; the model itself covers scales from 0.76 to 1.32
_MOST_SIDES = 4  # the closest look is at most this many of the model's inputs long


class Search:
    """Inputs for a trained model of any kind. `read` gives them under a preprocessing, and may be called twice."""

    def __init__(self, trained: TrainedModel, read: Callable[[Preprocessing], Samples], closer: bool = True) -> None:
        self.model, self.read, usual = trained.model, read, trained.preprocessing
        searches = self.model.geometric and usual.source_shape is not None
        any_size = replace(usual, source_shape=None)
        self.samples = read(any_size if searches and usual.source_shape == usual.shape else usual)
        self.looks: dict[Size, list[Size]] = {}
        if searches and closer:
            sizes = map(tuple, np.unique(self.samples.original_sizes, axis=0).tolist())
            self.looks = {size: _looks(size, usual) for size in sizes}
        if all(looks == [usual.shape[1:]] for looks in self.looks.values()):
            self.looks = {}

    @cached_property
    def detailed(self) -> Samples:
        """One size for all, so that no input's answer depends on the others."""
        channels, height, width = self.samples.shape
        shape = (channels, _MOST_SIDES * height, _MOST_SIDES * width)
        return self.read(replace(self.samples.preprocessing, source_shape=None, shape=shape))

    @torch.no_grad()
    def batches(self, progress: Progress | None = None) -> Iterator[tuple[Tensor, CapsuleOutput]]:
        """The samples in order and in the model's shape, with their capsules as they lie in that shape."""
        if not self.looks:
            yield from ((x, self.model(x)) for x in input_batches(self.model, self.samples, progress))
            return
        for index in range(len(self.samples)):
            seen, output = self.best_look(index)
            capsules = resized_capsules(output.poses, seen.shape[2:], self.samples.shape[1:])
            if progress:
                progress("Scoring", index + 1, len(self.samples))
            yield self.samples.take([index]).to(seen), output._replace(poses=capsules)

    @torch.no_grad()
    def best_look(self, index: int) -> tuple[Tensor, CapsuleOutput]:
        """One sample as the model is shown it, (1, C, h, w), and the model's output for that."""
        own_size = self.samples.shape[1:]
        looks = self.looks[tuple(self.samples.original_sizes[index].tolist())] if self.looks else [own_size]
        pictures = [self.enlarged([index], size).to(self.model.input_mean) for size in looks]
        return max(((x, self.model.eval()(x)) for x in pictures), key=lambda look: float(look[1].lengths.max()))

    def enlarged(self, rows: list[int], size: Size) -> Tensor:
        if size == self.samples.shape[1:]:
            return self.samples.take(rows)
        return functional.interpolate(self.detailed.take(rows), size, mode="bicubic", antialias=True)


def edit_for(trained: TrainedModel, invert: bool) -> Edit | None:
    return (lambda batch: inverted(trained.model, torch.from_numpy(batch)).numpy()) if invert else None


def picture_poses(trained: TrainedModel, samples: Samples, capsules: Tensor) -> dict[str, Tensor] | None:
    """The angle, x, y and scale, each (N, J), that the samples' class capsules hold. None for other models."""
    if not trained.model.geometric:
        return None
    placements = picture_placements(
        trained, Placed.from_capsules(capsules).poses, samples.shape[1:], samples.original_sizes
    )
    return dict(zip(FIELDS, placements.unbind(-1), strict=True))


def picture_placements(trained: TrainedModel, poses: Tensor, size: Size, originals: Array) -> Tensor:
    """Poses (N, K, 5) in images of `size`, as (angle, x, y, scale) in their originals, whose sizes are (N, 2)."""
    own, source = trained.preprocessing.shape[1:], trained.preprocessing.source_shape
    placements = _stretched_placements(poses, size, originals / size)
    # The training objects were resized too. If their images had many sizes, each is taken to be like them.
    training_stretch = np.divide(originals if source is None else [source[1:]], own)
    placements[..., 3] /= torch.from_numpy(np.sqrt(training_stretch.prod(1, keepdims=True)))
    return placements


def resized_capsules(capsules: Tensor, old: tuple[int, ...], new: tuple[int, ...]) -> Tensor:
    """Capsules (N, J, E) found in images of one size, as they lie once the images are stretched to another."""
    objects = Placed.from_capsules(capsules)
    placements = _stretched_placements(objects.poses, old, np.divide([new], old))
    return objects._replace(poses=from_placements(placements, new).to(capsules)).capsules()


def _stretched_placements(poses: Tensor, size: tuple[int, ...], stretch: Array) -> Tensor:
    placements = to_placements(poses.detach().float().cpu(), size).numpy()
    return torch.from_numpy(stretched(placements, stretch[:, :1], stretch[:, 1:]))


def _looks(size: Size, usual: Preprocessing) -> list[Size]:
    """Sizes from the smallest up. At one end the image fits the input; at the other, a pixel is as in training."""
    assert usual.source_shape is not None
    if size in (usual.source_shape[1:], usual.shape[1:]):
        return [usual.shape[1:]]
    natural = np.multiply(size, usual.shape[1:]) / usual.source_shape[1:]
    fitting = float((usual.shape[1:] / natural).min())
    low, high = sorted((fitting, min(1.0, _MOST_SIDES * fitting)))
    steps = math.ceil(math.log(high / low) / math.log(_LARGEST_STEP))
    return [tuple(max(1, round(side)) for side in natural * zoom) for zoom in np.geomspace(low, high, steps + 1)]
