"""Classifying new inputs, and the answers as JSON records, as rows of text and as a CSV file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.formatting import csv_text
from capsnet.nn import CapsuleOutput
from capsnet.tasks.base import Label, TrainedModel
from capsnet.tasks.classification.finding import ObjectSearch, for_finding, object_records, output_of, search_for
from capsnet.tasks.classification.out_of_distribution import compared, is_blank, mean_squared_error, present_classes
from capsnet.tasks.classification.polarity import inversion_warnings, looks_inverted
from capsnet.tasks.classification.search import picture_poses, resized_capsules
from capsnet.tasks.forward import Inputs

_POSE = " (angle {angle:z.0f}°, x {x:z.1f}, y {y:z.1f}, scale {scale:.2f})"


@dataclass(frozen=True, eq=False)
class Prediction:
    """The answers for N inputs.

    Attributes:
        labels: An entry of `classes` for each input; with several labels per sample or `top`, a list.
        scores: (N, J): each class capsule's length.
        names: Each input's file, row or number.
        poses: (N, J, E); None from an ensemble, whose members' poses have no common meaning.
        warnings: The inputs that were left out, or that look inverted.
        errors: (N,): the reconstruction's mean squared error; None where `familiar` is.
        familiar: Whether that is within `error_threshold`; None without one, and in an ensemble.
        pose: From a pose model: "angle", "x", "y" and "scale", each (N, J), in degrees counter-clockwise, pixels of the
            original image from its top left, and size against the training objects. Otherwise None.
        objects: From a pose model that lists them: each input's objects, the highest "score" first, with "label", the
            same four, and the "width" and "height" that it would have upright. Otherwise None.
    """

    labels: list[Any]
    scores: Tensor
    names: Sequence[str]
    poses: Tensor | None
    warnings: Sequence[str] = ()
    errors: Tensor | None = None
    familiar: list[bool] | None = None
    pose: dict[str, Tensor] | None = None
    objects: list[list[dict[str, Any]]] | None = None


def classify(
    trained: TrainedModel,
    inputs: Inputs,
    top: int | None = None,
    invert: bool = False,
    min_score: float | None = None,
    upright: bool = False,
) -> Prediction:
    def observe(x: Tensor, output: CapsuleOutput) -> dict[str, Tensor]:
        found = {"poses": output.poses.float(), "lengths": output.lengths.float()}
        if trained.error_threshold is not None and trained.model.decoder is not None:
            found["errors"] = mean_squared_error(*compared(trained.model, x, output, trained.thresholds))
        return found | {"blank": is_blank(x), "inverted": looks_inverted(trained.model, x)}

    check_top(top, trained.classes)
    trained = for_finding(trained, min_score, upright)
    search = search_for(trained, inputs, invert)
    samples, objects = search.samples, None
    if isinstance(search, ObjectSearch):
        batches, objects = [], []
        for some in search.each(inputs.progress):
            batches.append(batch := observe(some.x, output_of(search.model, some.objects)))
            if some.x.shape[1:] != samples.shape:
                batch["poses"] = resized_capsules(batch["poses"], some.x.shape[2:], samples.shape[1:])
            objects += object_records(trained, some, tuple(samples.original_sizes[some.rows[0]].tolist()), min_score)
    else:
        batches = [observe(x, output) for x, output in search.batches(inputs.progress)]
    found = {name: torch.cat([batch[name].cpu() for batch in batches]) for name in batches[0]}
    scores, errors = found["lengths"], found.get("errors")
    return Prediction(
        labels_of(trained, scores, top),
        scores,
        samples.names,
        found["poses"],
        [*samples.warnings, *inversion_warnings(trained.model, samples.names, found["inverted"], invert)],
        errors,
        None if errors is None else ((errors.double() <= (trained.error_threshold or 0)) & ~found["blank"]).tolist(),
        picture_poses(trained, samples, found["poses"]),
        objects,
    )


def labels_of(trained: TrainedModel, scores: Tensor, top: int | None) -> list[Any]:
    check_finite(scores)
    classes = trained.classes
    if top is not None:
        longest = scores.argsort(dim=1, descending=True, stable=True)[:, :top]
        return [[classes[index] for index in row] for row in longest.tolist()]
    if trained.thresholds is None:
        return [classes[index] for index in scores.argmax(1).tolist()]
    present = present_classes(scores, trained.thresholds).tolist()
    return [[name for name, there in zip(classes, row, strict=True) if there] for row in present]


def check_top(top: object, classes: Sequence[Label]) -> None:
    whole = isinstance(top, Integral) and not isinstance(top, bool)
    if top is not None and not (whole and top in range(1, len(classes) + 1)):
        raise CapsnetError(f"--top is {top!r}, but must be from 1 to the number of classes, {len(classes)}.")


def check_finite(lengths: Tensor) -> None:
    if not lengths.isfinite().all():
        raise CapsnetError("The model's answer is not finite. Check that the inputs are like the training data.")


def prediction_records(prediction: Prediction, classes: Sequence[Label]) -> Iterator[dict[str, Any]]:
    names = [str(name) for name in classes]
    for index, (name, label) in enumerate(zip(prediction.names, prediction.labels, strict=True)):
        scores = dict(zip(names, prediction.scores[index].tolist(), strict=True))
        record = {"input": name, _label_key(label): label, "scores": scores}
        if prediction.pose is not None:
            record["pose"] = {str(one): pose for one, pose in _poses(prediction, index, classes).items()}
        if prediction.objects is not None:
            record["objects"] = prediction.objects[index]
        yield record | _hint(prediction, index)


def prediction_rows(prediction: Prediction, classes: Sequence[Label]) -> Iterator[tuple[str, str, str]]:
    for index, name in enumerate(prediction.names):
        answer = ", ".join(
            f"{label} {prediction.scores[index, classes.index(label)]:.3f}{_POSE.format(**pose) if pose else ''}"
            for label, pose in _poses(prediction, index, classes).items()
        )
        if prediction.objects is not None and not isinstance(prediction.labels[index], list):
            objects = sorted(prediction.objects[index], key=lambda one: one["x"])
            each = [f"{one['label']} {one['score']:.3f}{_POSE.format(**one)}" for one in objects]
            answer = ", ".join(each) or f"(none) best guess: {answer}"
        yield name, answer or "(none)", "" if _hint(prediction, index).get("familiar", True) else "unfamiliar"


def prediction_csv(prediction: Prediction, classes: Sequence[Label]) -> str:
    """A row for each input: its name, its label or labels, the lengths, if it is familiar, any pose and objects."""
    separator = next((mark for mark in ";|" if not any(mark in str(name) for name in classes)), "\n")
    scores, fields = [f"score_{name}" for name in classes], list(prediction.pose or {})
    rows: list[list[Any]] = [["input", _label_key(prediction.labels[0]), *scores, *_hint(prediction, 0), *fields]]
    for index, (name, label) in enumerate(zip(prediction.names, prediction.labels, strict=True)):
        values = [*prediction.scores[index].tolist(), *_hint(prediction, index).values()]
        cells: list[Any] = [
            str(value).lower() if isinstance(value, bool) else Decimal(f"{value:.6f}") for value in values
        ]
        poses = _poses(prediction, index, classes).values()
        for field in fields:
            each = [Decimal(f"{pose[field]:.3f}") for pose in poses]
            cells.append(each[0] if len(each) == 1 else separator.join(map(str, each)))
        rows.append([name, separator.join(map(str, label)) if isinstance(label, list) else label, *cells])
    if prediction.objects is not None:
        lists = (separator.join(str(one["label"]) for one in objects) for objects in prediction.objects)
        rows = [[*row, cell] for row, cell in zip(rows, ["objects", *lists], strict=True)]
    return csv_text(rows)


def _label_key(label: object) -> str:
    return "labels" if isinstance(label, list) else "label"


def _poses(prediction: Prediction, index: int, classes: Sequence[Label]) -> dict[Label, dict[str, float]]:
    """The label or labels of one input, each with its angle, x, y and scale if the model gives them."""
    fields, found = (prediction.pose or {}).items(), prediction.labels[index]
    labels = found if isinstance(found, list) else [found]
    return {label: {field: float(values[index, classes.index(label)]) for field, values in fields} for label in labels}


def _hint(prediction: Prediction, index: int) -> dict[str, float | bool]:
    if prediction.errors is None or prediction.familiar is None:
        return {}
    return {"reconstruction_error": float(prediction.errors[index]), "familiar": prediction.familiar[index]}
