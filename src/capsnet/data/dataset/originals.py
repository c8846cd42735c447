"""Images at their own size, for tasks that look at every pixel. They are read one at a time, as they are needed."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from capsnet.data.io import files
from capsnet.data.io.raw import RawSample, UnreadableError, to_unit_range
from capsnet.data.options import DataOptions
from capsnet.data.preprocess.checks import ValueRange, look_reversed, reversed_error
from capsnet.data.preprocess.preprocessing import Preprocessing
from capsnet.data.store import Array
from capsnet.data.targets.base import as_tensor
from capsnet.errors import CapsnetError, format_shape
from capsnet.formatting import counted

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

_CHANNELS = (1, 3)


def read_image(path: str | os.PathLike[str]) -> "Tensor":
    """Read an image file, rotated upright and with any transparency composited.

    Args:
        path: The file.

    Returns:
        A float32 tensor (C, H, W) in 0..1, with 1 or 3 channels.
    """
    try:
        raw = files.read(Path(path))
        if not isinstance(raw, RawSample):
            raise UnreadableError("an array, not an image")
        if raw.values.ndim != 3:
            raise UnreadableError(f"a volume of {format_shape(raw.values.shape[1:])}, not one image")
        _check_finite(raw.values)
    except UnreadableError as error:
        raise CapsnetError(f"Cannot read {path}: {error}.") from error
    return as_tensor(np.ascontiguousarray(to_unit_range(raw.values)))


def as_in_training(item: Any, name: str, preprocessing: Preprocessing, options: DataOptions) -> RawSample:
    """A new input, in the order of colours and on the scale that a model learnt from."""
    raw = files.read(item, files.stacks_pages(preprocessing.shape))
    is_array, raw = not isinstance(raw, RawSample), _with_channels_first(raw, preprocessing)
    if ends := options.input_ends:
        raw = RawSample(preprocessing.from_range(raw.values, ends), raw.spacing)
    if is_array and options.bgr and len(raw.values) == 3:
        return replace(raw, values=raw.values[::-1])
    if is_array and options.bgr is None and look_reversed(raw.values[None], preprocessing).any():
        raise reversed_error(f"the input {name}")
    return raw


def read_original(item: Any, preprocessing: Preprocessing) -> Array:
    """An image as uint8 (C, H, W), with the channels and the range of values that a model learnt from."""
    values = _with_channels_first(files.read(item), preprocessing).values
    if values.ndim != 3 or len(values) not in _CHANNELS:
        raise UnreadableError(f"{format_shape(values.shape)}, which is not one grey or colour image")
    _check_finite(values)
    if (values.dtype == np.uint8) != (preprocessing.depth == "uint8"):  # no unit is shared, but black and white are
        if preprocessing.clip and preprocessing.depth != "uint8":
            raise UnreadableError(f"8 bits deep, and the model learnt from {preprocessing.depth} values")
        values = np.rint(255 * to_unit_range(values)).astype(np.uint8)
    elif preprocessing.depth != "uint8" or preprocessing.rescales:
        seen = ValueRange()
        seen.add(values)
        seen.check(preprocessing, "the image")
        shares = (values.astype(np.float32) - preprocessing.low) / (preprocessing.high - preprocessing.low)
        values = np.rint(255 * shares.clip(0, 1)).astype(np.uint8)
    if len(values) > preprocessing.shape[0]:
        return values[:1] if values.strides[0] == 0 else np.asarray(as_image(values).convert("L"))[None]
    return np.broadcast_to(values, (preprocessing.shape[0], *values.shape[1:]))


def read_whole(item: Any, preprocessing: Preprocessing) -> RawSample:
    """An image or a volume in its own units, with the channels that a model learnt from."""
    raw = _with_channels_first(files.read(item, files.stacks_pages(preprocessing.shape)), preprocessing)
    values, (channels, *size) = raw.values, preprocessing.shape
    if values.ndim != 1 + len(size) or (len(values) != channels and {len(values), channels} != set(_CHANNELS)):
        wanted = f"{preprocessing.kind}s of {counted(channels, 'channel')}"
        raise UnreadableError(f"{format_shape(values.shape)}, and the model learnt from {wanted}")
    _check_finite(values)
    if len(values) > channels:
        values = values.mean(0, np.float32, keepdims=True)
    return preprocessing.in_own_units(replace(raw, values=np.broadcast_to(values, (channels, *values.shape[1:]))))


def as_image(values: Array) -> "Image":
    """From uint8 (C, H, W). Pillow is imported only here, so that arrays load without it."""
    from PIL.Image import fromarray

    return fromarray(values.transpose(1, 2, 0) if len(values) == 3 else values[0])


def _with_channels_first(raw: RawSample | Array, preprocessing: Preprocessing) -> RawSample:
    if isinstance(raw, RawSample):
        return raw
    channels, *size = preprocessing.shape
    if raw.ndim == len(size):
        return RawSample(raw[None])
    if raw.ndim == 3 == 1 + len(size) and raw.shape[2] == 4 != channels != len(raw) and not np.ptp(raw[..., 3]):
        raw = raw[..., :3]  # RGBA with nothing transparent
    is_last = raw.ndim > len(size) and len(raw) != channels and raw.shape[-1] in (channels, *_CHANNELS)
    return RawSample(np.moveaxis(raw, -1, 0) if is_last else raw)


def _check_finite(values: Array) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnreadableError("holds missing (NaN) or infinite values")
