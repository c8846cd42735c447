"""Images at their own size, for tasks that look at every pixel. They are read one at a time, as they are needed."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from capsnet.data.formats.manifest import Request
from capsnet.data.formats.objects import as_array, as_item, is_picture
from capsnet.data.io import files, video
from capsnet.data.io.raw import RawSample, UnreadableError, to_unit_range
from capsnet.data.names import natural_key
from capsnet.data.preprocess.planning import ValueRange
from capsnet.data.preprocess.preprocessing import Preprocessing
from capsnet.data.store import Array
from capsnet.errors import CapsnetError, format_shape
from capsnet.formatting import counted

if TYPE_CHECKING:
    from PIL.Image import Image

_CHANNELS = (1, 3)


class Input(NamedTuple):
    name: str
    item: Any  # a path, a PIL image or an array


def read_original(item: Any, preprocessing: Preprocessing) -> Array:
    """An image as uint8 (C, H, W), with the channels and the range of values that a model learnt from."""
    raw = files.read(item)
    values = raw.values if isinstance(raw, RawSample) else _channels_first(raw)
    if values.ndim != 3 or len(values) not in _CHANNELS:
        raise UnreadableError(f"{format_shape(values.shape)}, which is not one grey or colour image")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnreadableError("holds missing (NaN) or infinite values")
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
        return np.asarray(as_image(values).convert("L"))[None]
    return np.broadcast_to(values, (preprocessing.shape[0], *values.shape[1:]))


def read_whole(item: Any, preprocessing: Preprocessing) -> RawSample:
    """An image or a volume in its own units, with the channels that a model learnt from."""
    raw, (channels, *size) = files.read(item), preprocessing.shape
    if not isinstance(raw, RawSample):
        is_last = raw.ndim > len(size) and len(raw) != channels and raw.shape[-1] in (channels, *_CHANNELS)
        raw = RawSample(raw[None] if raw.ndim == len(size) else np.moveaxis(raw, -1, 0) if is_last else raw)
    values = raw.values
    if values.ndim != 1 + len(size) or (len(values) != channels and {len(values), channels} != set(_CHANNELS)):
        wanted = f"{preprocessing.noun}s of {counted(channels, 'channel')}"
        raise UnreadableError(f"{format_shape(values.shape)}, and the model learnt from {wanted}")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnreadableError("holds missing (NaN) or infinite values")
    if len(values) > channels:
        values = values.mean(0, np.float32, keepdims=True)
    return preprocessing.in_own_units(replace(raw, values=np.broadcast_to(values, (channels, *values.shape[1:]))))


def as_image(picture: Array) -> "Image":
    """From uint8 (C, H, W). Pillow is imported only here, so that arrays load without it."""
    from PIL.Image import fromarray

    return fromarray(picture.transpose(1, 2, 0) if len(picture) == 3 else picture[0])


def each_input(inputs: Any, request: Request) -> Iterator[Input]:
    """The images in files, folders, archives, videos, PIL images or arrays, in order and with progress."""
    with ExitStack() as stack:
        listed = [found for value in _values(inputs) for found in _listed(*value, request, stack)]
        if not listed:
            raise CapsnetError("There are no inputs. Give at least one image, folder or video.")
        counts = [video.count_frames(item) if video.is_video(item) else 1 for _, item in listed]
        total, done = 0 if None in counts else sum(count or 0 for count in counts), 0
        for name, item in listed:
            for number, picture in enumerate(video.frames(item) if video.is_video(item) else [item]):
                yield Input(f"{name}[{number}]" if video.is_video(item) else name, picture)
                request.report("Looking", done := done + 1, total)


def _values(inputs: Any) -> Iterable[tuple[int, Any]]:
    if isinstance(inputs, str | os.PathLike) or is_picture(inputs):
        return enumerate([inputs])
    if hasattr(inputs, "__array__"):
        array = as_array(inputs, "the inputs")
        is_one = array.ndim == 2 or (array.ndim == 3 and bool({array.shape[0], array.shape[2]} & set(_CHANNELS)))
        return enumerate([array] if is_one else array)
    if not isinstance(inputs, list | tuple):
        raise CapsnetError(f"Cannot read inputs from a {type(inputs).__name__}. Give paths, PIL images or an array.")
    return enumerate(inputs)


def _listed(position: int, value: Any, request: Request, stack: ExitStack) -> list[Input]:
    if not isinstance(value, str | os.PathLike):
        return [Input(f"[{position}]", as_item(value))]
    name, path = os.fspath(value), Path(value).expanduser()
    if not path.exists():
        raise CapsnetError(f"There is no file or folder at {name}. Check the path.")
    if path.is_dir():
        pictures, others = files.gather(path, stack_slices=False)
        found = sorted([*(file for file, _ in pictures), *filter(video.is_video, others)], key=natural_key)
        if not found:
            raise CapsnetError(f"{name} holds no images and no videos. Check the path.")
        return [Input(str(Path(name) / file.relative_to(path)), file) for file in found]
    if files.format_of(path) or video.is_video(path):
        return [Input(name, path)]
    from capsnet.data.formats import discovery  # with every format's reader, which a plain file does without

    manifest = discovery.read(path.absolute(), request, stack)
    return [Input(f"{name}:{inner}", item) for inner, item in zip(manifest.names, manifest.each_item(), strict=True)]


def _channels_first(array: Array) -> Array:
    if array.ndim == 2:
        return array[None]
    return array.transpose(2, 0, 1) if array.ndim == 3 and len(array) not in _CHANNELS else array
