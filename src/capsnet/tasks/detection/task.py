"""Detection as a task. The outputs are each image's rows in its own pixels, padded with zeros, (N, K, 7 + 2 P + 2 V).

After the keypoints come the V points of the outline, if the model gives one.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from capsnet.data import Samples
from capsnet.data.dataset.originals import as_image
from capsnet.data.preprocess.augmentation import Augmentation
from capsnet.data.store import Array
from capsnet.data.targets.boxes import SCORE, SIDES
from capsnet.data.targets.objects import Objects
from capsnet.errors import CapsnetError, Failure
from capsnet.formatting import counted
from capsnet.models import Batch, Model, TrainingDefaults
from capsnet.models.detection.base import OBJECT_SIZE, Detector
from capsnet.models.detection.pretrained import load_pretrained
from capsnet.tasks.base import Graph, Sampler, Schedule, Task
from capsnet.tasks.detection import metrics
from capsnet.tasks.detection.graph import detector_graph
from capsnet.tasks.detection.labels import Survey, objects_of, outline_points, without_cut
from capsnet.tasks.detection.loss import detector_loss
from capsnet.tasks.detection.partial import RevisingSampler
from capsnet.tasks.detection.result import Detections, detect_each, least_score, legend_of
from capsnet.tasks.detection.sampler import CropAugmentation, CropSampler
from capsnet.tasks.detection.scale import LEARNT, WorkingImages, check_enlargement, scale_of
from capsnet.tasks.detection.scores import ObjectEvaluation, ObjectScores
from capsnet.tasks.detection.search import find_objects
from capsnet.tasks.detection.template import Templates
from capsnet.tasks.forward import Inputs, Progress, TrainedModel
from capsnet.tasks.scores import Scores
from capsnet.tasks.workers import Workers

if TYPE_CHECKING:  # it brings the reader of every format
    from capsnet.data import LabelledData

_EPOCHS = 5  # crops are drawn without end, so an epoch is only the stretch between two validations
_USUAL_STEPS, _MOST_STEPS = 650, 3400  # from random weights: for one image, and for any number
_HEAD_START = 450  # steps that pretrained weights save
_PARTIAL_LENGTH = 2
_USUAL_CONTRAST = 0.25  # --contrast at the crops' usual change of light
_UPRIGHT_ROTATION = 10.0
_PLENTY = 100  # images
_STRENGTHS = {"zoom": (1.5, 1.2), "light": (1.0, 0.5), "hidden": (0.4, 0.2)}  # for one image, and for plenty
_FOR_TEMPLATES = CropAugmentation(mirror=False, zoom=1.2, stretch=1.04, pastes=1, crowded=0.1, hidden=0.25)
_SCENES, _TEST_SCENES, _LEAST_SHARE = 60, 8, 0.8  # made from templates, and what must be right in the unseen ones
_STEPS_TO_JUDGE = 300  # a shorter run is a trial, and does not fail


class Detection(Task):
    """Finding every object in an image, with its place, angle, size, keypoints and outline."""

    targets = Objects
    model_type = Detector
    default_model = "voting"
    headline = "map"
    has_thresholds = has_slow_sampler = True
    predict_options = ("min_score", "count", "region", "pixel_size")
    export_options = ("image", "size", "min_score", "max_objects")
    evaluation = ObjectEvaluation
    scores = ObjectScores
    result = Detections
    explainer = "capsnet.tasks.detection.page:DetectionExplainer"

    def wrap(self, module: torch.nn.Module, input_shape: tuple[int, ...], num_classes: int) -> Model:
        raise CapsnetError("A detector of your own must be a subclass of capsnet.models.Detector, registered by name.")

    def model_options(self, family: type[Detector], train: Samples) -> dict[str, object]:
        return (Templates(train) if objects_of(train).template else Survey(train)).options()

    def initialise(self, model: Detector) -> None:
        if model.has_stored_start:
            load_pretrained(model)

    def legend(self, train: Samples) -> dict[str, Any]:
        truth = objects_of(train)
        axis = list(truth.axis) if truth.axis else None
        return {"keypoints": list(truth.keypoints), "axis": axis, "object_size": truth.object_size}

    def adapt(self, model: Detector, train: Samples) -> None:
        """A model that goes on from another run must give what these labels hold."""
        truth, options = objects_of(train), model.options
        if truth.template or options.templates:
            templates = Templates(train) if truth.template else None
            if not templates or [one.image.size[::-1] for one in templates.each] != [t[:2] for t in options.templates]:
                raise CapsnetError("A detector that learns from a template must start afresh. Leave --start-from out.")
            templates.store_in(model)
            return
        has = _kind_of_labels(options.symmetry, options.keypoints, options.outlines != "none")
        needed = _kind_of_labels(Survey(train).symmetry, len(truth.keypoints), truth.outlines is not None)
        if has != needed:
            raise CapsnetError(
                f"The model has {has}, and the labels have {needed}. Set --symmetry to match, or train a new model."
            )

    def describe(self, model: Detector, train: Samples) -> list[str]:
        options, truth = model.options, objects_of(train)
        lines = [f"Scale: the model sees images at {scale_of(options):.0%} of their size"]
        if options.levels > 1:
            lines[0] += f", and at {counted(options.levels - 1, 'smaller size')}, each half of the last"
        for name, symmetry, (*_, is_handed) in zip(truth.classes, model.symmetries.tolist(), options.templates):  # noqa: B905
            kinds = {0: "is round, so it has no angle", 1: "has its angle over the full circle"}
            lines.append(f"The part {name} " + kinds.get(symmetry, f"looks the same {symmetry} times in a circle"))
            if is_handed:
                lines[-1] += ". Its mirror image differs, and is answered as flipped"
        if options.templates:
            return lines
        sizes = truth.rows()[truth.rows()[:, SCORE] > 0, SIDES].max(1) * scale_of(options) / OBJECT_SIZE
        if count := int(((sizes < LEARNT[0]) | (sizes > LEARNT[1] * 2 ** (options.levels - 1))).sum()):
            lines.append(f"Ignored, being far smaller or larger than the rest: {counted(count, 'object')}")
        if 0 in options.symmetries:
            round_ones = [str(name) for name, own in zip(truth.classes, options.symmetries, strict=True) if not own]
            lines.append(f"Without an angle, as in the labels: {', '.join(round_ones)}")
        if options.contrast != 1:
            lines.append(f"Contrast: the objects are faint, so the model multiplies it by {options.contrast:g}")
        if model.symmetry and options.edges != "whole" and options.outlines == "none":
            box = "an upright box" if options.edges == "upright" else "a box"
            lines.append(f"Edges: as in the labels, an object that is cut off gets {box} around what is seen")
        return lines

    def schedule(self, train: Samples, defaults: TrainingDefaults, difficulty: float) -> Schedule:
        """More labels repay more steps, up to a point, and so do more classes, keypoints and outlines."""
        truth = objects_of(train)
        length = max(truth.counts().sum() / 25, len(train)) ** 0.44
        if not truth.template:
            length *= len(truth.classes) ** 0.25 * (1.3 if truth.keypoints or truth.outlines is not None else 1)
        if truth.are_partial().any():  # it first has to find the objects that it then learns from
            length = max(length, _PARTIAL_LENGTH)
        saved = _HEAD_START / len(truth.classes) if defaults.pretrained else 0  # classes are still learnt from nothing
        steps = min(_USUAL_STEPS * length * defaults.length - saved, _MOST_STEPS * defaults.length)
        steps = 50 * round(steps / 50)
        return Schedule(steps // _EPOCHS * defaults.batch_size, _EPOCHS, defaults.batch_size)

    def augmentation(self, data: "LabelledData", epochs: float, difficulty: float) -> Augmentation:
        """The crops' own changes, in the terms of the flags."""
        usual = _crop_augmentation(objects_of(data.train))
        if not objects_of(data.train).template:
            survey = Survey(data.train)
            rotation = 180 if survey.symmetry or survey.is_isotropic() else _UPRIGHT_ROTATION
            usual = replace(usual, rotation=rotation, mirror=survey.can_mirror())
            if survey.scale()[1] > 1:  # each level already sees a range of sizes
                usual = replace(usual, zoom=min(usual.zoom, 1.2))
        zoom, contrast = round(usual.zoom - 1, 3), _USUAL_CONTRAST * usual.light
        return Augmentation(
            rotate=usual.rotation, zoom=zoom, mirror=usual.mirror, contrast=contrast, erase=usual.hidden
        )

    def sampler(self, model: Detector, train: Samples, augmentation: Augmentation, budget: int) -> Sampler:
        if augmentation.shift:
            raise CapsnetError("A detector trains on crops from anywhere in its images. Leave --shift out.")
        options, changes = model.options, _crop_augmentation(objects_of(train))
        changes = replace(changes, rotation=augmentation.rotate, zoom=1 + augmentation.zoom, mirror=augmentation.mirror)
        changes = replace(changes, light=augmentation.contrast / _USUAL_CONTRAST, hidden=augmentation.erase)
        if options.templates:
            zoom = options.zoom / 2 ** ((options.levels - 1) / 2)
            scenes, objects = zip(*Templates(train).scenes(0, _SCENES, zoom), strict=True)
            sizes, options = np.array([scene.size for scene in scenes]), replace(options, zoom=options.zoom / zoom)
            return CropSampler(
                WorkingImages(scenes.__getitem__, sizes, model.channels, options, budget), objects, changes
            )
        survey, largest = Survey(train), int(train.original_sizes.prod(1).argmax())
        check_enlargement(train.names[largest], int(train.original_sizes[largest].prod()), options.zoom)
        images = WorkingImages(lambda n: as_image(train.original(n)), survey.sizes, model.channels, options, budget)
        ends_at_edges = model.symmetry and options.edges != "whole" and not survey.outlines
        rows = without_cut(survey.objects, survey.sizes) if ends_at_edges else survey.objects
        return RevisingSampler(CropSampler(images, rows, changes, survey.outlines), train, budget)

    def loss(self, model: Detector, batch: Batch, reconstruction_weight: float) -> Tensor:
        return detector_loss(model, batch, reconstruction_weight)

    def diagnose(self, trained: TrainedModel, train: Samples, val: Scores | None, steps: int, rate: float) -> list[str]:
        if trained.model.options.templates:
            return _checked_on_new_scenes(trained, Templates(train), steps)
        if not val or val["map50"] is None or val["map50"] >= 0.1:
            return []
        return [
            Failure(
                "The model finds almost none of the validation objects. Look at the labels with `capsnet inspect`: "
                "every object in a training image needs one, unless you pass --partial. If they are right, try more "
                "--steps."
            )
        ]

    def reading_options(self, trained: TrainedModel) -> dict[str, object]:
        legend = legend_of(trained)
        own = {"axis": legend.axis, "symmetry": legend.symmetry, "object_size": legend.object_size}
        return super().reading_options(trained) | own

    def infer(self, trained: TrainedModel, samples: Samples, progress: Progress | None = None) -> Iterator[Tensor]:
        model = trained.model.eval()

        def outputs(image: Array) -> Tensor:
            found = find_objects(model, image)
            rows = found.rows
            if found.outlines is not None:
                rows = np.hstack([rows, outline_points(found.outlines).view(float)])
            return torch.nn.functional.pad(torch.from_numpy(rows).float(), (0, 0, 0, 1)).unsqueeze(0)

        with Workers(model.input_mean.device) as workers:
            for done, rows in enumerate(workers.map(outputs, map(samples.original, range(len(samples)))), 1):
                yield rows
                if progress:
                    progress("Scoring", done, len(samples))

    def score(self, trained: TrainedModel, outputs: Tensor, samples: Samples) -> dict[str, Any]:
        return ObjectEvaluation(self, trained, samples, outputs).with_intervals()

    def predict(self, trained: TrainedModel, inputs: Inputs, **options: Any) -> Iterator[Detections]:
        return detect_each(trained, inputs, **options)

    def graph(self, trained: TrainedModel, **options: Any) -> Graph:
        return detector_graph(trained, **options)


def _kind_of_labels(symmetry: int, keypoints: int, has_outlines: bool) -> str:
    return f"symmetry {symmetry}, {counted(keypoints, 'keypoint')} and {'' if has_outlines else 'no '}outlines"


def _crop_augmentation(truth: Objects) -> CropAugmentation:
    if truth.template:
        return _FOR_TEMPLATES
    # Many images show the variety themselves, and learning an invented one too costs a short run its fit.
    plenty = min(1.0, math.log(len(truth)) / math.log(_PLENTY))
    strengths: Any = {name: round(few + plenty * (many - few), 2) for name, (few, many) in _STRENGTHS.items()}
    # A point does not say where its object ends, so pastes are rough. Without them a few marks are learnt by heart.
    if truth.object_size and not truth.are_partial().any():
        strengths |= {"pastes": 0, "crowded": 0, "hidden": 0, "clutter": 0}
    return CropAugmentation(swaps=tuple(truth.legend.mirror_order), point_size=truth.object_size, **strengths)


def _checked_on_new_scenes(trained: TrainedModel, templates: Templates, steps: int) -> list[str]:
    scenes, labels = zip(*templates.scenes(1, _TEST_SCENES, 1.0, gap=1.2), strict=True)
    found = [find_objects(trained.model.eval(), scene, least_score(trained)).rows for scene in scenes]
    hits = int(metrics.match(found, labels, len(trained.classes)).hits[:, 0].sum())
    parts, answers = (sum(map(len, each)) for each in (labels, found))
    if hits >= _LEAST_SHARE * max(parts, answers):
        return []
    outcome = (
        f"In new scenes made from the template, the model finds {hits} of {counted(parts, 'part')}, and "
        f"{counted(answers - hits, 'other thing')}."
    )
    if steps < _STEPS_TO_JUDGE:
        return [f"{outcome} It needs more --steps."]
    return [
        Failure(f"{outcome} Use a sharp image of the whole part on a plain background, or label a few real images.")
    ]
