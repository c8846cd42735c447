"""Classifying new inputs, and the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from capsnet.data import Samples
from capsnet.errors import CapsnetError
from capsnet.formatting import table_lines
from capsnet.tasks.classification import hints
from capsnet.tasks.classification.search import Search
from capsnet.tasks.forward import Label, TrainedModel
from capsnet.tasks.results import TILE_SIDE, Record, Result
from capsnet.tasks.scores import as_table

if TYPE_CHECKING:
    from PIL.Image import Image

_POSE = " (angle {angle:z.0f}°, x {x:z.1f}, y {y:z.1f}, scale {scale:.2f})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Prediction(Result[Record]):
    """A classifier's answers for N inputs. An index gives one input's line of `capsnet predict --json`.

    Attributes:
        labels: An entry of `classes` for each input; with several labels per sample or `top`, a list.
        scores: (N, J): each class capsule's length.
        poses: (N, J, E); None from an ensemble, whose members' poses have no common meaning.
        errors: (N,): the reconstruction's mean squared error; None where `familiar` is.
        familiar: Whether that is within `error_threshold`; None without one, and in an ensemble.
        pose: From a pose model: "angle", "x", "y" and "scale", each (N, J), in degrees counter-clockwise, pixels of the
            original image from its top left, and size against the training objects. Otherwise None.
        objects: From a pose model that lists them: each input's objects, the highest "score" first, with "label", the
            same four, and the "width" and "height" that it would have upright. Otherwise None.
        samples: The inputs, as the model saw them.
    """

    labels: list[Any]
    scores: Tensor
    samples: Samples
    poses: Tensor | None = None
    errors: Tensor | None = None
    familiar: list[bool] | None = None
    pose: dict[str, Tensor] | None = None
    objects: list[list[dict[str, Any]]] | None = None

    @classmethod
    def mean(cls, trained: TrainedModel, each: Sequence[Self], **options: Any) -> Self:
        scores = torch.stack([prediction.scores for prediction in each]).mean(0)
        labels, samples = labels_of(trained, scores, options.get("top")), each[0].samples
        return cls.of(trained, samples, labels=labels, scores=scores, samples=samples, warnings=each[0].warnings)

    def lines(self) -> list[str]:
        marks = ["" if familiar else "unfamiliar" for familiar in self.familiar or [True] * len(self)]
        return table_lines([(name, self._in_words(row), marks[row]) for row, name in enumerate(self.names)], indent="")

    def remarks(self) -> list[str]:
        if not (count := (self.familiar or []).count(False)):
            return []
        return [f"Unfamiliar: {count:,} of {len(self):,}, which are blank or are reconstructed poorly. {hints.CAVEAT}"]

    def _record(self, index: int) -> Record:
        scores = dict(zip(map(str, self.trained.classes), self.scores[index].tolist(), strict=True))
        record = {"input": self.names[index], self._label_key(): self.labels[index], "scores": scores}
        if self.pose is not None:
            record["pose"] = {str(label): pose for label, pose in self._poses(index).items()}
        if self.objects is not None:
            record["objects"] = self.objects[index]
        if self.errors is not None and self.familiar is not None:
            record |= {"reconstruction_error": float(self.errors[index]), "familiar": self.familiar[index]}
        return record

    def _rows(self) -> list[Record]:
        """With several labels, the cells of the labels and of their poses are lists."""
        rows = []
        for record in self.records():
            scores, poses, objects = record.pop("scores"), record.pop("pose", {}), record.pop("objects", None)
            row = {key: record.pop(key) for key in ("input", self._label_key())}
            row |= {f"score_{name}": score for name, score in scores.items()} | record
            for field in self.pose or ():
                values = [pose[field] for pose in poses.values()]
                row[field] = values[0] if len(values) == 1 else values
            rows.append(row if objects is None else row | {"objects": [one["label"] for one in objects]})
        return rows

    def _table(self) -> str:
        def cell(value: object, digits: int) -> object:
            if isinstance(value, list):
                return separator.join(str(cell(one, digits)) for one in value)
            if isinstance(value, float):
                return Decimal(f"{value:.{digits}f}")  # not text, which would be guarded where it is negative
            return str(value).lower() if isinstance(value, bool) else value

        names = "".join(map(str, self.trained.classes))
        separator, poses = next((mark for mark in ";|" if mark not in names), "\n"), self.pose or ()
        return as_table([{key: cell(v, 3 if key in poses else 6) for key, v in row.items()} for row in self._rows()])

    def _draw(self, index: int, side: int | None) -> "Image":
        """An image, a volume's middle slice or a signal, over its answer. A sentence is its own name."""
        from PIL import Image, ImageDraw, ImageFont

        x, side = self.samples.take([index])[0].clamp(0, 1).numpy(), (side or TILE_SIDE) // 2
        tile = Image.new(
            "RGB", (2 * side, 24 + (0 if self.samples.preprocessing.kind == "sentence" else side)), "white"
        )
        pen = ImageDraw.Draw(tile)
        if x.ndim > 2:
            x = x[:, x.shape[1] // 2] if x.ndim == 4 else x
            image = Image.fromarray((255 * (x.transpose(1, 2, 0) if len(x) == 3 else x.mean(0))).astype(np.uint8))
            scale = min(2 * side / image.width, side / image.height)
            tile.paste(image.resize([max(1, round(scale * n)) for n in image.size], Image.Resampling.NEAREST), (0, 24))
        elif self.samples.preprocessing.kind != "sentence":
            for channel in x:
                points = np.stack([np.linspace(0, 2 * side, len(channel)), 24 + (side - 1) * (1 - channel)], 1)
                pen.line(points.ravel().tolist(), "grey")
        pen.text((0, 2), " ".join(self._in_words(index).split()), "black", ImageFont.load_default(14))
        return tile

    def _in_words(self, index: int) -> str:
        scores = dict(zip(self.trained.classes, self.scores[index].tolist(), strict=True))
        answer = ", ".join(
            f"{label} {scores[label]:.3f}{_POSE.format(**pose) if pose else ''}"
            for label, pose in self._poses(index).items()
        )
        if self.objects is not None and not isinstance(self.labels[index], list):
            objects = sorted(self.objects[index], key=lambda one: one["x"])
            each = [f"{one['label']} {one['score']:.3f}{_POSE.format(**one)}" for one in objects]
            answer = ", ".join(each) or f"(none) best guess: {answer}"
        return answer or "(none)"

    def _label_key(self) -> str:
        return "labels" if isinstance(self.labels[0], list) else "label"

    def _poses(self, index: int) -> dict[Label, dict[str, float]]:
        """The label or labels of one input, each with its angle, x, y and scale if the model gives them."""
        fields, found, classes = (self.pose or {}).items(), self.labels[index], self.trained.classes
        labels = found if isinstance(found, list) else [found]
        return {one: {field: float(values[index, classes.index(one)]) for field, values in fields} for one in labels}


def classify(search: Search, top: int | None, invert: bool | None) -> Prediction:
    trained, samples, batches, listed = search.trained, search.samples, [], []
    with torch.inference_mode():  # joining the batches afterwards gives ordinary tensors
        for viewing in search.batches():
            batch = {"poses": search.capsules(viewing).float(), "lengths": viewing.output.lengths.float()}
            if trained.error_threshold is not None and trained.model.decoder is not None:
                batch["errors"] = hints.mean_squared_error(*search.compared(viewing))
            batch |= {"blank": hints.is_blank(viewing.x), "inverted": hints.looks_inverted(trained.model, viewing.x)}
            batches.append(batch)
            listed += search.objects(viewing)
    whole = {name: torch.cat([batch[name].cpu() for batch in batches]) for name in batches[0]}
    scores, errors = whole["lengths"], whole.get("errors")
    familiar = None if errors is None else (errors.double() <= (trained.error_threshold or 0)) & ~whole["blank"]
    return Prediction.of(
        trained,
        samples,
        labels=labels_of(trained, scores, top),
        scores=scores,
        samples=samples,
        poses=whole["poses"],
        warnings=[*samples.warnings, *hints.check_polarity(trained, samples.names, whole["inverted"], invert)],
        errors=errors,
        familiar=None if familiar is None else familiar.tolist(),
        pose=search.placements(whole["poses"]),
        objects=listed or None,
    )


def labels_of(trained: TrainedModel, scores: Tensor, top: int | None) -> list[Any]:
    check_finite(scores)
    classes = trained.classes
    if top is not None:
        longest = scores.argsort(dim=1, descending=True, stable=True)[:, :top]
        return [[classes[index] for index in row] for row in longest.tolist()]
    if trained.thresholds is None:
        return [classes[index] for index in scores.argmax(1).tolist()]
    present = hints.present_classes(scores, trained.thresholds).tolist()
    return [[name for name, there in zip(classes, row, strict=True) if there] for row in present]


def check_top(top: object, classes: Sequence[Label]) -> None:
    whole = isinstance(top, Integral) and not isinstance(top, bool)
    if top is not None and not (whole and top in range(1, len(classes) + 1)):
        raise CapsnetError(f"--top is {top!r}, but must be from 1 to the number of classes, {len(classes)}.")


def check_finite(lengths: Tensor) -> None:
    if not lengths.isfinite().all():
        raise CapsnetError("The model's answer is not finite. Check that the inputs are like the training data.")
