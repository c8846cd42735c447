"""A detector as an ONNX graph, from a raw image to the objects of `predict`, and the check that they are those."""

from copy import copy
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capsnet.data.dataset.originals import as_image, read_original
from capsnet.data.io.raw import RawSample, UnreadableError
from capsnet.data.store import Array
from capsnet.data.targets.boxes import ANGLE, KEYPOINTS, LABEL, SCORE, SIDES, X, Y, angle_between
from capsnet.errors import CapsnetError
from capsnet.formatting import counted
from capsnet.models.detection.base import OBJECT_SIZE, Detector, grid_places
from capsnet.tasks import raw
from capsnet.tasks.base import Checked, Graph, Session
from capsnet.tasks.detection.alignment import Aligner
from capsnet.tasks.detection.result import least_score, legend_of
from capsnet.tasks.detection.rows import Found, only, taken
from capsnet.tasks.detection.scale import check_enlargement, rescaled, scale_of
from capsnet.tasks.detection.search import (
    ImageObjects,
    as_arrays,
    at_level,
    find_objects,
    finished,
    level_scale,
    settled,
)
from capsnet.tasks.forward import TrainedModel

_LUMA = (19595.0, 38470.0, 7471.0)  # Pillow's
_MAX_OBJECTS, _LARGEST_TOP_K = 100, 3839  # TensorRT takes no larger
_CHECKED_SIDE = 1024  # of the model's pixels
_OFF_PLACE, _OFF_ANGLE, _OFF_SCORE = 0.01 * OBJECT_SIZE, 0.5, 0.01  # in the model's pixels, and in degrees
_ONE_IN = 50  # objects may differ by more, since rounding can tip a choice between two votes or two guesses


def detector_graph(
    trained: TrainedModel, image: Any = None, size: Any = None, min_score: float | None = None, max_objects: Any = None
) -> Graph:
    """The arguments are those of `capsnet.export_onnx`."""
    model, made, least = copy(trained.model.eval()), trained.preprocessing, least_score(trained, min_score)
    size = raw.fixed_size(size, made)
    model.max_objects = _capacity(model, size, max_objects)
    aligner, (example, axes) = Aligner(model), raw.traced_input(made, size)
    name, windows = _with_objects(trained, image, size, least)

    def outputs(image: Tensor) -> Found:
        x, extent = image[0], (image.shape[2], image.shape[1])
        if made.depth != "uint8" or made.rescales:
            x = (255 * ((x.float() - made.low) / (made.high - made.low)).clamp(0, 1)).round()
        pixels = _grey(x) if model.channels == 1 else x
        levels = []
        for level in range(model.options.levels):
            small = _resized(pixels, level_scale(model, level), model.channels)
            found = at_level(model, small, level, least)
            levels.append(found | {"objects": rescaled(found["objects"], (small.shape[2], small.shape[1]), extent)})
        found = settled(model, levels, extent, aligner, lambda scale: _resized(_grey(x), scale, 1))
        if "masks" in found:
            found = only(found, _is_seen(found, extent), model.is_static)
        # The centre of an outline's box is not known until it has been traced.
        found = finished(model, found, least, None if "masks" in found and model.symmetry == 2 else extent)
        counts = found["objects"][:, SCORE] > 0
        if model.is_static:
            return found | {"objects": torch.where(counts.unsqueeze(1), found["objects"], 0)}
        return taken(found, counts.nonzero().squeeze(1))

    def check(session: Session) -> Checked:
        errors = [_difference(trained, session, values, least, name, model.max_objects) for values in windows]
        largest = max(float(each.max(initial=0)) for each in errors)
        found = counted(len(errors[0]), "object")
        return Checked(
            largest, f"In onnxruntime it finds the {found} of predict in {name}, within {largest:.2g} pixels."
        )

    metadata = {"keypoints": legend_of(trained).keypoints, "min_score": least}
    return Graph(outputs, axes, metadata, {"image": example}, check)


def _capacity(model: Detector, size: tuple[int, ...] | None, asked: Any) -> int | None:
    if size is None:
        if asked is not None:
            raise CapsnetError("--max-objects is for a fixed --size. Without one there is no limit, so leave it out.")
        return None
    check_enlargement("an image of this --size", size[0] * size[1], model.options.zoom)
    most = _LARGEST_TOP_K // model.options.levels
    if asked is not None and not (isinstance(asked, Integral) and 1 <= int(asked) <= most):
        raise CapsnetError(f"--max-objects is {asked!r}, but must be a whole number from 1 to {most:,}.")
    return int(asked or _MAX_OBJECTS)


def _grey(x: Tensor) -> Tensor:
    """(H, W, C) as (H, W, 1), rounded as Pillow does."""
    return (raw.grey(x.float(), _LUMA) + 0.5).floor()


def _resized(pixels: Tensor, scale: float, channels: int) -> Tensor:
    """What `model_input` gives."""
    x = pixels.movedim(-1, 0)
    if scale != 1:
        x = raw.resampled(pixels, [raw.scaled_side(side, scale) for side in pixels.shape[:2]], rounded=True)
    return raw.repeated(x, channels).float() * (1 / 255)


def _is_seen(found: Found, size: tuple[int, int]) -> Tensor:
    """Whether a pixel of each mask lies within the image."""
    masks, matrices = found["masks"], found["mask_to_image"]
    side = masks.shape[-1]
    points = matrices[..., :2] @ (grid_places((side, side), 1, masks).T + (side - 1) / 2) + matrices[..., 2:]
    depths = points.minimum(torch.tensor(size, dtype=points.dtype).unsqueeze(1) - points).amin(1)
    return depths.minimum(masks.flatten(1) - 0.5).amax(1) > 0


def _predicted(trained: TrainedModel, values: Array, least: float, name: str) -> ImageObjects:
    check_enlargement(name, values[0].size, trained.model.options.zoom)
    try:
        return find_objects(trained.model, as_image(read_original(RawSample(values), trained.preprocessing)), least)
    except UnreadableError as error:
        raise CapsnetError(f"Cannot use {name}: {error}. Give another --image.") from None


def _with_objects(
    trained: TrainedModel, image: Any, size: tuple[int, ...] | None, least: float
) -> tuple[str, list[Array]]:
    """The name of an image in which `predict` finds something, and the parts of it that the graph is to be given."""
    name, options = None, trained.model.options
    for name, sample in raw.real_inputs(trained, image):
        values = sample.values
        if options.templates and image is None:  # a template ends where its part does
            values = raw.window(values, [2 * side for side in values.shape[1:]], np.divide(values.shape[1:], 2))
        if len(rows := _predicted(trained, values, least, name).rows):
            if size:
                values = raw.window(values, size, rows[0, [Y, X]])
                if len(values) != trained.model.channels:
                    pixels = torch.from_numpy(raw.as_input(values)[0]).float()
                    pixels = _grey(pixels) if trained.model.channels == 1 else pixels
                    values = raw.repeated(pixels.movedim(-1, 0), trained.model.channels).numpy().astype(values.dtype)
                return name, [values]
            whole = np.minimum(values.shape[1:], round(_CHECKED_SIDE / scale_of(options)))
            return name, [raw.window(values, sides, rows[0, [Y, X]]) for sides in (whole, whole * 3 // 4 | 1)]
    if name is None:
        raise CapsnetError(
            "A detector's file is checked against predict on a real image, and the training images are not at hand. "
            "Name an image that shows some of the objects, with --image."
        )
    raise CapsnetError(
        f"The model finds nothing in {name}, so the file could not be checked. Name an --image that shows some of the "
        "objects, or lower --min-score."
    )


def _difference(
    trained: TrainedModel, session: Session, values: Array, least: float, name: str, max_objects: int | None
) -> Array:
    """How many pixels each object of the graph is from its partner in `predict`. It fails if they do not agree."""
    from scipy.spatial import KDTree

    model, ours = trained.model, _predicted(trained, values, least, name)
    found = {key: torch.from_numpy(array) for key, array in session({"image": raw.as_input(values)}).items()}
    found = only(found | {"objects": found["objects"].double()}, found["objects"][:, SCORE] > 0, False)
    if "masks" in found:
        theirs = as_arrays(model, found, (values.shape[2], values.shape[1]), least)
    else:
        theirs = ImageObjects(
            found["objects"].numpy(), flipped=found["flipped"].numpy() if "flipped" in found else None
        )
    faults, errors = 0, np.zeros(0)
    for one, other in ((theirs, ours), (ours, theirs)):
        agrees = np.zeros(len(one.rows), bool)
        if len(one.rows) and len(other.rows) and np.isfinite([one.rows.sum(), other.rows.sum()]).all():
            keys = [X, Y, LABEL, SCORE]
            nearest = KDTree(other.rows[:, keys]).query(one.rows[:, keys])[1]
            partners = other.take(nearest)
            gaps, symmetries = abs(one.rows - partners.rows), model.symmetries.numpy()[one.rows[:, LABEL].astype(int)]
            errors = np.hstack([gaps[:, :ANGLE], gaps[:, SIDES], gaps[:, KEYPOINTS:]]).max(1)
            agrees = (errors * scale_of(model.options) <= _OFF_PLACE) & (gaps[:, LABEL] + gaps[:, SCORE] <= _OFF_SCORE)
            agrees &= angle_between(gaps[:, ANGLE], symmetries.clip(min=1)) <= _OFF_ANGLE
            agrees &= np.equal(one.flipped, partners.flipped) & (np.bincount(nearest)[nearest] == 1)  # type: ignore[arg-type]
            errors = errors[agrees]
        faults = max(faults, int((~agrees & ~(one.rows[:, SCORE] < least + _OFF_SCORE)).sum()))
    if faults > len(ours.rows) // _ONE_IN:
        remedy = "Check any model of your own for randomness, or for branches on a tensor's values."
        if max_objects and len(ours.rows) > max_objects / 4:
            remedy = (
                f"Raise --max-objects from {max_objects}: it must also leave room for guesses that come to nothing."
            )
        raise CapsnetError(
            f"In {name}, predict finds {counted(len(ours.rows), 'object')} and onnxruntime {len(theirs.rows)}, and "
            f"they differ in {faults}, so the file was not written. {remedy}"
        )
    return errors
