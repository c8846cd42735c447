"""Segmentation as a task, which takes the spacing, the patch, the depth and the intensities from the data.

Masks are too large to keep, so an output is a comparison with the truth, (N, J, 4).
"""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from capsnet.data import Samples
from capsnet.data.preprocess.augmentation import Augmentation
from capsnet.data.store import Array
from capsnet.data.targets.masks import IGNORED, Masks
from capsnet.errors import CapsnetError, Failure, format_shape
from capsnet.formatting import some
from capsnet.intervals import ratio
from capsnet.models import Batch, Model, Segmenter, TrainingDefaults
from capsnet.tasks.base import Graph, Sampler, Schedule, Task
from capsnet.tasks.forward import Inputs, Progress, TrainedModel, spread
from capsnet.tasks.scores import Scores
from capsnet.tasks.segmentation import scores as scoring
from capsnet.tasks.segmentation.cases import MaskLegend, in_unit_range, legend_of, masks_of, read_case
from capsnet.tasks.segmentation.graph import segmenter_graph
from capsnet.tasks.segmentation.patches import ON_A_CLASS, PatchSampler
from capsnet.tasks.segmentation.result import Segmentations, segment_each

if TYPE_CHECKING:  # it brings the reader of every format
    from capsnet.data import LabelledData

# For images and for volumes. Two CPU cores set the sizes; --model-options and --steps take larger ones.
_PATCH_PIXELS = {2: 128**2, 3: 40**3}
_THICKNESS = {2: 32, 3: 12}  # pixels; more than this across the thinnest class is detail that costs and does not help
_STEPS_FOR_ONE_CASE, _MOST_STEPS = {2: 360, 3: 300}, {2: 3000, 3: 1400}
_EPOCHS, _LEVELS, _SHORTEST_TO_HALVE = 5, 3, 8
_MEASURED = 8  # cases
_AIR = -900  # Hounsfield units
_SIDES = ("left", "right", "dext", "sinist")
_SIDE_LETTERS = {"l", "r", "lt", "rt", "lv", "rv", "la", "ra", "lh", "rh"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OFF_CENTRE = 0.05  # of the width


class Segmentation(Task):
    """A class for every pixel or voxel."""

    targets = Masks
    model_type = Segmenter
    default_model = "caps-unet"
    headline = "dice"
    export_options = ("image", "size")
    evaluation = scoring.MaskEvaluation
    scores = scoring.MaskScores
    result = Segmentations
    explainer = "capsnet.tasks.segmentation.page:SegmentationExplainer"

    def wrap(self, module: torch.nn.Module, input_shape: tuple[int, ...], num_classes: int) -> Model:
        raise CapsnetError("A network of your own must be a subclass of capsnet.models.Segmenter, registered by name.")

    def model_options(self, family: type[Segmenter], train: Samples) -> dict[str, object]:
        masks, made = masks_of(train), train.preprocessing
        sizes = np.array([mask.size for mask in masks.values])
        spacings = np.array([mask.spacing or [1] * sizes.shape[1] for mask in masks.values])
        spacing = np.array(masks.asked_spacing or _spacing(masks_of(spread(train, _MEASURED)), np.median(spacings, 0)))
        patch, strides = _patch_and_strides(np.median(sizes * spacings, 0) / spacing, spacing)
        has_unit = made.clip or _is_ct(train) or (made.depth == "uint8" and made.shape[0] == 3)
        chosen = {
            "spacing": tuple(float(f"{length:.4g}") for length in spacing),
            "patch": patch,
            "strides": strides,
            "intensity": "fixed" if has_unit else "each",
        }
        return {name: value for name, value in chosen.items() if name in family.Options.__dataclass_fields__}

    def adapt(self, model: Segmenter, train: Samples) -> None:
        """Fix the intensities' scale. A CT scan is clipped to nearly all that its structures span, as in nnU-Net."""
        if model.options.intensity != "fixed":
            return
        cases, is_ct, parts = spread(train, _MEASURED), _is_ct(train) and not train.preprocessing.clip, []
        for index in range(len(cases)):
            values, indices = read_case(cases, index).values, masks_of(cases).indices(index)
            chosen = values[:, (indices > 0) & (indices != IGNORED)] if is_ct else values.reshape(len(values), -1)
            parts.append(in_unit_range(chosen[:, :: chosen.shape[1] // 50_000 + 1], train.preprocessing))
        if (pixels := torch.cat(parts, 1)).shape[1]:
            limits = pixels.quantile(torch.tensor([0.005, 0.995]), 1)
            if is_ct and (limits[1] > limits[0]).all():
                model.input_limits.copy_(limits.view_as(model.input_limits))
                pixels = pixels.clamp(*limits.unsqueeze(2))
            model.standardise_like(pixels.unsqueeze(0))

    def legend(self, train: Samples) -> dict[str, Any]:
        masks = masks_of(train)
        legend = MaskLegend(masks.codes, masks.colours, masks.palette, masks.ignored, masks.binary, masks.as_shown)
        return msgspec.to_builtins(legend)

    def describe(self, model: Segmenter, train: Samples) -> list[str]:
        options, unit = model.options, "mm" if train.preprocessing.spacing else "pixels of the files"
        steps = "×".join(f"{step:g}" for step in options.spacing)
        spacing = f", at a spacing of {steps} {unit}" if steps else ""
        scale = "one scale for all inputs" if options.intensity == "fixed" else "each input standardised by itself"
        clipped = ", clipped to those of the structures" if model.input_limits.max() < 1e29 else ""
        return [
            f"Patches: {format_shape(options.patch)}{spacing}; {ON_A_CLASS:.0%} are put on a class, however rare",
            f"Intensities: {scale}{clipped}",
        ]

    def schedule(self, train: Samples, defaults: TrainingDefaults, difficulty: float) -> Schedule:
        rank = len(train.shape) - 1
        steps = min(_STEPS_FOR_ONE_CASE[rank] * len(train) ** (1 / 3), _MOST_STEPS[rank]) * defaults.length
        batch_size = min(defaults.batch_size, 4 if rank == 2 else 2)
        return Schedule(max(1, round(steps / 50)) * 50 // _EPOCHS * batch_size, _EPOCHS, batch_size)

    def augmentation(self, data: "LabelledData", epochs: float, difficulty: float) -> Augmentation:
        """A mirror would swap the left kidney for the right, and classes that are only numbered may be those."""
        masks = masks_of(data.train)
        words = {word.casefold() for name in masks.classes for word in _WORD.findall(str(name))}
        is_sided = any(word in _SIDE_LETTERS or word.startswith(_SIDES) or word.endswith(_SIDES) for word in words)
        mirror = not is_sided and (masks.named or len(masks.classes) == 2) and not _lies_to_one_side(data.train)
        return Augmentation(rotate=15, zoom=0.15, mirror=mirror, contrast=0.25)

    def sampler(self, model: Segmenter, train: Samples, augmentation: Augmentation, budget: int) -> Sampler:
        return PatchSampler(model, train, augmentation, budget)

    def loss_input(self, model: Segmenter, batch: Batch) -> Tensor:
        return model.padded_logits(batch.x).float()

    def diagnose(self, trained: TrainedModel, train: Samples, val: Scores | None, steps: int, rate: float) -> list[str]:
        classes = val["per_class"] if val else {}
        missed = [name for name, row in classes.items() if row["dice"] is not None and row["dice"] < 0.1]
        remedy = "Look at the masks with `capsnet inspect`. If they are right, try more --steps."
        return [Failure(f"The model finds almost nothing of these classes: {some(missed)}. {remedy}")] if missed else []

    def reading_options(self, trained: TrainedModel) -> dict[str, object]:
        legend, made = legend_of(trained), trained.preprocessing
        ignored = "none" if legend.ignored is None and 255 in legend.values else legend.ignored
        # Any scale will do where each input is standardised, and stating the model's own stops the check of it.
        any_scale = trained.model.options.intensity == "each" and made.depth != "uint8"
        input_range = f"{made.low},{made.high}" if any_scale else None
        of_masks = {"ignore_value": ignored, "binary_masks": legend.binary, "input_range": input_range}
        if legend.as_shown:
            of_masks["data_version"] = 2
        return super().reading_options(trained) | of_masks

    def infer(self, trained: TrainedModel, samples: Samples, progress: Progress | None = None) -> Iterator[Tensor]:
        classes = trained.model.num_classes
        for index in range(len(samples)):
            try:
                case, found, truth = scoring.answered(trained, samples, index)
                yield torch.from_numpy(scoring.compare(found, truth, classes, case.spacing)).float()[None]
            except FloatingPointError:  # the caller knows what that means
                yield torch.full((1, classes, 4), torch.nan)
            if progress:
                progress("Scoring", index + 1, len(samples))

    def score(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> dict[str, Any]:
        return scoring.score(outputs, samples, trained.classes)

    def predict(self, trained: TrainedModel, inputs: Inputs, **options: Any) -> Iterator[Segmentations]:
        return segment_each(trained, inputs)

    def graph(self, trained: TrainedModel, **options: Any) -> Graph:
        return segmenter_graph(trained, **options)


def _lies_to_one_side(train: Samples) -> bool:
    """Whether some class keeps to one side in every case, as the one of a pair that is wanted does, or the heart."""
    masks, offsets = masks_of(spread(train, _MEASURED)), []
    for indices in map(masks.indices, range(len(masks))):
        rows, width = indices.reshape(-1, indices.shape[-1]), indices.shape[-1]
        counts = np.array([(rows == label).sum(0) for label in range(1, len(masks.classes))])
        offsets.append(ratio(counts @ ((np.arange(width) + 0.5) / width - 0.5), counts.sum(1)))
    seen = np.isfinite(offsets).sum(0)
    most = np.maximum(np.greater(offsets, _OFF_CENTRE).sum(0), np.less(offsets, -_OFF_CENTRE).sum(0))
    return bool(((seen > 0) & (most == seen)).any())


def _is_ct(train: Samples) -> bool:
    lowest, highest = train.preprocessing.raw_range or (0, 0)
    return lowest < _AIR and highest < 40_000


def _spacing(masks: Masks, native: Array) -> Array:
    """The files' own, unless every class is thick. Thickness is a class's volume over its surface."""
    volumes, surfaces = masks.pixels().sum(0), np.zeros(len(masks.classes))
    for indices in map(masks.indices, range(len(masks))):
        for axis, length in enumerate(native):
            first, second = np.moveaxis(indices, axis, 0)[:-1], np.moveaxis(indices, axis, 0)[1:]
            on_border = np.concatenate([first[first != second], second[first != second]])
            surfaces += np.bincount(on_border, minlength=IGNORED + 1)[: len(surfaces)] / length
    thinnest = min(2 * len(native) * volumes[surfaces > 0] / surfaces[surfaces > 0], default=0)
    coarser = thinnest / _THICKNESS[len(native)]
    return np.asarray(np.where(coarser > 1.25 * native, coarser, native))


def _patch_and_strides(size: Array, spacing: Array) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """The usual case, with its longest sides cut down. A level halves the axes that are long and fine."""
    patch = size.clip(min=1)
    while patch.prod() > _PATCH_PIXELS[len(size)] * 1.001:
        patch[(patch * spacing).argmax()] *= 0.99
    strides, reached = [], np.ones(len(size), int)
    for _ in range(_LEVELS):
        is_long, steps = patch / reached >= _SHORTEST_TO_HALVE, spacing * reached
        strides.append(1 + (is_long & (steps < 2 * steps[is_long].min(initial=math.inf))))
        reached *= strides[-1]
    sides = np.maximum(1, (patch / reached + 0.25).astype(int)) * reached
    return tuple(sides.tolist()), tuple(tuple(stride.tolist()) for stride in strides)
