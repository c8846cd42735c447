"""Finding the objects in new images and videos, and the result."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import groupby, islice
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from PIL import Image, ImageOps

from capsnet.data.dataset.inputs import Input, each_input
from capsnet.data.dataset.originals import as_image, read_original
from capsnet.data.formats.annotations import writers
from capsnet.data.formats.annotations.writers import Detected
from capsnet.data.io.video import file_of, frame_named
from capsnet.data.store import Array
from capsnet.data.targets.boxes import ANGLE, LABEL
from capsnet.data.targets.drawing import draw_objects
from capsnet.data.targets.objects import Legend
from capsnet.errors import CapsnetError
from capsnet.formatting import counted, table_lines
from capsnet.tasks.detection.frames import MOST_FRAMES, MOST_PIXELS, find_in_frames
from capsnet.tasks.detection.scale import check_enlargement
from capsnet.tasks.detection.search import ImageObjects, find_objects
from capsnet.tasks.forward import Inputs, TrainedModel, evaluating
from capsnet.tasks.results import Record, Result, Write
from capsnet.tasks.workers import Workers

if TYPE_CHECKING:
    from pandas import DataFrame

_PIXEL_SIZE = re.compile(r"\s*(\d*[.,]?\d+(?:e-?\d+)?)\s*([^\W\d_]+)(?:\s*/\s*(?:px|pixel))?\s*")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Detections(Result[Record]):
    """The objects in N images. An index gives one image's `{"input", "objects"}`, as `predict --json` prints it.

    Attributes:
        found: For each image its objects, best first, as arrays: `rows`, and `outlines` (shapely geometries),
            `keypoint_scores` and `flipped` where the model gives them.
        files: Each image's file, which may name a video's frame, or None if it has none.
        images: Each image, or None if it is read again when it is needed.
        pixel_sizes: For each image the side of a pixel and its unit, or None.
    """

    formats: ClassVar[Mapping[str, bool]] = writers.FORMATS

    found: Sequence[ImageObjects] = ()
    files: Sequence[Path | None] = ()
    images: Sequence[Image.Image | None] = ()
    pixel_sizes: Sequence[tuple[float, str] | None] = ()

    @property
    def objects(self) -> list[Array]:
        """For each image a row for each object: x, y, angle, length, width, class, score, and the keypoints."""
        return [one.rows for one in self.found]

    def counts(self) -> "DataFrame":
        """The number of objects, with a row for each image and a column for each class."""
        from pandas import DataFrame

        classes = list(self.trained.classes)
        counts = [np.bincount(rows[:, LABEL].astype(int), minlength=len(classes)) for rows in self.objects]
        return DataFrame(counts, list(self.names), classes).rename_axis("input")

    def to_pandas(self) -> "DataFrame":
        """A table with a row for each object. It has its columns even if there is none."""
        if any(map(len, self.objects)) or not len(self):
            return super().to_pandas()
        one = self.found[0]
        columns = self._legend(0).columns(one.rows, one.outlines, one.keypoint_scores, one.flipped)
        return super().to_pandas().reindex(columns=["input", *(name for name in columns if name != "symmetry")])

    def lines(self) -> list[str]:
        return [line for index in range(len(self)) for line in _lines(self._record(index), self._legend(index))]

    def light(self) -> Self:
        named = zip(self.files, self.images, strict=True)
        return replace(self, images=[None if file else image for file, image in named])

    @classmethod
    @contextmanager
    def writer(cls, trained: TrainedModel, path: Path, format: str) -> Iterator[Write]:
        """The file is opened by the first image, which brings the size of the pixels."""
        write: writers.Write | None = None

        def write_part(part: Self) -> None:
            nonlocal write
            for index in range(len(part)):
                write = write or stack.enter_context(writers.writing(path, format, part._legend(index)))
                write(part._detected(index))

        with ExitStack() as stack:
            yield write_part

    def _sources(self) -> Sequence[object]:
        return self.files

    def _legend(self, index: int) -> Legend:
        return replace(legend_of(self.trained), pixel_size=self.pixel_sizes[index])

    def _detected(self, index: int) -> Detected:
        one, name, file = self.found[index], self.names[index], self.files[index]
        return Detected(name, one.rows, self._image(index), file, one.outlines, one.keypoint_scores, one.flipped)

    def _record(self, index: int) -> Record:
        one = self.found[index]
        return self._legend(index).record(self.names[index], one.rows, one.outlines, one.keypoint_scores, one.flipped)

    def _rows(self) -> list[Record]:
        rows = []
        for record in self.records():
            for one in record["objects"]:
                points, scores = one.pop("keypoints", {}).items(), one.pop("keypoint_scores", {}).items()
                columns = {f"{name}_{axis}": v for name, point in points for axis, v in zip("xy", point, strict=True)}
                rows.append({"input": record["input"]} | one | columns | {f"{name}_score": v for name, v in scores})
        return rows

    def _draw(self, index: int, side: int | None) -> Image.Image:
        one = self.found[index]
        return draw_objects(self._image(index), one.rows, self._legend(index), outlines=one.outlines, side=side)

    def _image(self, index: int) -> Image.Image:
        if image := self.images[index]:
            return image
        given = next(each_input(self.files[index], self.trained.preprocessing, read=read_original))
        if given.error:
            raise given.failure()
        return as_image(given.values)

    @classmethod
    def _format_of(cls, path: Path) -> str:
        return writers.format_of(path)

    @classmethod
    def _folders_beside(cls, path: Path, format: str) -> list[Path]:
        return [folder for folder, _ in writers.outputs(path, format)[1:]]


def legend_of(trained: TrainedModel) -> Legend:
    options, stored = trained.model.options, trained.legend
    return Legend(
        trained.classes,  # type: ignore[arg-type]
        tuple(stored.get("keypoints", ())),
        options.symmetry,
        tuple(stored["axis"]) if stored.get("axis") else None,
        object_size=stored.get("object_size"),
        outlines=options.outlines != "none",
        symmetries=options.symmetries,
    )


def least_score(trained: TrainedModel, min_score: float | None = None) -> float:
    if min_score is None:
        return (trained.thresholds or [trained.model.threshold])[0]
    if not (isinstance(min_score, Real) and 0 <= min_score <= 1):
        raise CapsnetError(f"--min-score is {min_score!r}, but must be from 0 to 1.")
    return float(min_score)


class ObjectFinder:
    """A trained detector with the options of `predict`, for one image at a time.

    Args:
        trained: The detector.
        min_score: The score from which an object counts, in place of the model's own threshold.
        region: A mask of the images' size, as a file or an array, which is white where objects are wanted.
        pixel_size: The side of a pixel with its unit, such as "0.05mm".

    Attributes:
        threshold: The score from which an object counts.
        legend: What the rows mean.
    """

    def __init__(
        self, trained: TrainedModel, min_score: float | None = None, region: Any = None, pixel_size: str | None = None
    ) -> None:
        self.model, self.threshold = evaluating(trained.model), least_score(trained, min_score)
        self.device = self.model.input_mean.device
        self.legend = replace(legend_of(trained), pixel_size=None if pixel_size is None else _measure(pixel_size))
        self.region = None if region is None else _region(region)

    def find(self, image: Image.Image, least: float | None = None, expected: Array | None = None) -> ImageObjects:
        """The objects in all of the image that score `least`. `expected` are rows where some may lie."""
        return find_objects(self.model, image, self.threshold if least is None else least, expected=expected)

    def in_region(self, found: ImageObjects, image: Image.Image, name: str) -> ImageObjects:
        """Those whose centres lie in the region."""
        if self.region is None:
            return found
        if self.region.shape != image.size[::-1]:
            raise CapsnetError(
                f"The --region is {self.region.shape[1]}×{self.region.shape[0]} pixels, and {name} is "
                f"{image.width}×{image.height}. Draw the region on an image of the inputs' size."
            )
        columns, rows = found.rows[:, :ANGLE].astype(int).clip(0, np.subtract(image.size, 1)).T
        return found.take(self.region[rows, columns])


def detect_each(
    trained: TrainedModel, inputs: Inputs, min_score: float | None = None, count: int | None = None, **options: Any
) -> Iterator[Detections]:
    finder = ObjectFinder(trained, min_score, **options)
    if count is not None and not (isinstance(count, Integral) and count >= 1):
        raise CapsnetError(f"--count is {count!r}, but must be a whole number from 1 up.")

    def answers(block: list[Input]) -> list[Detections]:
        if block[0].error:
            return [Detections(trained=trained, unreadable={block[0].name: block[0].error})]
        images = [as_image(given.values) for given in block]
        check_enlargement(block[0].name, images[0].width * images[0].height, trained.model.options.zoom)
        each = find_in_frames(finder.model, [given.values for given in block], finder.threshold)
        return [
            Detections(
                trained=trained,
                names=[given.name],
                found=[finder.in_region(found, image, given.name).take(slice(count))],
                files=[given.item if isinstance(given.item, Path) else None],
                images=[image],
                pixel_sizes=[finder.legend.pixel_size],
            )
            for given, image, found in zip(block, images, each, strict=True)
        ]

    with Workers(finder.device) as workers:
        for block in workers.map(answers, _blocks(inputs.each(trained.preprocessing, read_original))):
            yield from block


def _blocks(inputs: Iterable[Input]) -> Iterator[list[Input]]:
    """A video's frames a few at a time, and any other input by itself."""

    def video_of(given: Input) -> object:
        is_frame = not given.error and isinstance(given.item, Path) and frame_named(given.item)
        return (file_of(given.item), given.values.shape) if is_frame else object()

    for _, frames in groupby(inputs, video_of):
        for first in frames:
            most = 1 if first.error else min(MOST_FRAMES, MOST_PIXELS // first.values.size)
            yield [first, *islice(frames, max(0, most - 1))]  # noqa: B031


def _region(source: Any) -> Array:
    """(H, W): where a mask is bright or, if it has a transparent part, opaque."""
    if isinstance(source, str | os.PathLike):
        try:
            with Image.open(Path(source).expanduser()) as image:
                source = ImageOps.exif_transpose(image)
        except OSError as error:
            raise CapsnetError(f"Cannot read the --region {source}: {error.strerror or 'not an image'}.") from None
    if isinstance(source, Image.Image) and source.mode == "P":
        source = source.convert("RGBA")
    values = np.atleast_3d(np.asarray(source)).astype(np.float32)
    if values.shape[2] in (2, 4):
        values = values[..., -1:] if np.ptp(values[..., -1]) else values[..., :-1]
    if not (values := values.max(2)).any():
        raise CapsnetError("The --region is all black. Paint white where objects are to be found.")
    return values > values.max() / 2


def _measure(pixel_size: object) -> tuple[float, str]:
    found = _PIXEL_SIZE.fullmatch(str(pixel_size))
    if not found or not 0 < (side := float(found[1].replace(",", "."))) < math.inf:
        raise CapsnetError(
            f"--pixel-size is {pixel_size!r}, but must be a length with its unit, such as 0.05mm or 2um."
        )
    return side, found[2].replace("µ", "u").replace("μ", "u")


def _lines(record: Record, legend: Legend) -> list[str]:
    unit, table = legend.pixel_size[1] if legend.pixel_size else None, []
    for one in record["objects"]:
        cells = [f"{one['label']} {one['score']:.2f}", f"at {one['x']:.1f}, {one['y']:.1f}"]
        if not legend.object_size:
            in_pixels = f"{one['length']:.0f}×{one['width']:.0f}"
            cells.append(f"{one[f'length_{unit}']:.3g}×{one[f'width_{unit}']:.3g} {unit}" if unit else in_pixels)
        cells.append("" if one["angle"] is None else f"{round(one['angle'], 1) % 360:.1f}°")
        if "area" in one:
            cells.append(f"area {one[f'area_{unit}2']:.4g} {unit}²" if unit else f"area {one['area']:.0f}")
        table.append([*cells, "flipped" if one.get("flipped") else ""])
    return [f"{record['input']}: {counted(len(table), 'object')}", *table_lines(table)]
