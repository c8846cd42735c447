"""Unlabelled samples for a trained model, and one image by itself."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from capsnet.data.dataset.decoding import decode
from capsnet.data.dataset.samples import Samples
from capsnet.data.formats.manifest import Arrays, Manifest, Progress, Request, Sentence, from_arrays
from capsnet.data.formats.objects import as_array, as_item, is_picture
from capsnet.data.formats.tables.delimited import text_lines
from capsnet.data.io import files
from capsnet.data.io.raw import RawSample, UnreadableError, to_unit_range
from capsnet.data.options import DEFAULTS, DataOptions
from capsnet.data.preprocess.axes import match_layout
from capsnet.data.preprocess.preprocessing import Preprocessing
from capsnet.data.store import Array
from capsnet.data.targets.base import as_tensor
from capsnet.errors import CapsnetError, format_shape
from capsnet.text import text_encoding

if TYPE_CHECKING:
    from torch import Tensor


def read_inputs(
    inputs: Any,
    preprocessing: Preprocessing,
    options: DataOptions = DEFAULTS,
    *,
    progress: Progress | None = None,
    edit: Callable[[Array], Array] | None = None,
) -> Samples:
    """Preprocess inputs exactly as a model's training data was, keeping their order.

    `inputs` is a batch or one sample as an array or tensor; or a path (of a sample, folder, table, array file or
    archive) or PIL image; or a list of these. For a model of text, a string that names no file is a sentence.
    Samples are named by their paths as given, or by their positions.
    `edit` then changes them, a float32 batch in 0..1 at a time.
    """
    request = Request(options, progress, model=preprocessing, needs_labels=False)
    with ExitStack() as stack:
        if not (parts := list(_merged(_manifests(inputs, request, stack)))):
            raise CapsnetError("There are no inputs. Give at least one file, image or array.")
        data = decode(_joined(parts, []), request, parts)
    data.originals = [item for part in parts for item in part.each_item()]
    if edit is not None and request.wants_text:
        raise CapsnetError("A sentence cannot be inverted. Leave --invert out.")
    if edit is not None:
        for span, x in data.chunks():
            data.store.write(span.start, np.rint(255 * edit(x / np.float32(255))) if x.dtype == np.uint8 else edit(x))
    return Samples(data, data.rows)


def _manifests(inputs: Any, request: Request, stack: ExitStack) -> list[Manifest]:
    if isinstance(inputs, str | os.PathLike) or is_picture(inputs):
        inputs = [inputs]
    elif hasattr(inputs, "__array__"):
        array = as_array(inputs, "the inputs")
        inputs = list(array) if array.dtype.kind in "OU" and array.ndim == 1 else array
    elif isinstance(inputs, Iterable) and not isinstance(inputs, Mapping | bytes):
        inputs = list(inputs)
        if inputs and all(isinstance(value, int | float | np.number | list | tuple) for value in inputs):
            inputs = as_array(inputs, "the inputs")
    else:
        raise CapsnetError(f"Cannot read inputs from a {type(inputs).__name__}. Give paths, PIL images or an array.")
    if isinstance(inputs, np.ndarray):
        batch = from_arrays("Array", {"all": (_as_batch(inputs, request), None)}, "the input")
        return [replace(batch, origin="the input")]
    return [_from_value(value, position, request, stack) for position, value in enumerate(inputs)]


def _from_value(value: Any, position: int, request: Request, stack: ExitStack) -> Manifest:
    if not isinstance(value, str | os.PathLike):
        return Manifest("Input", [as_item(value)], [f"[{position}]"], origin="the inputs")
    if request.wants_text and isinstance(value, str) and not _names_a_file(value):
        return Manifest("Input", [Sentence(value)], [str(value)], origin="the inputs")
    if request.wants_text and (path := Path(value)).suffix.lower() == ".txt" and path.is_file():
        lines = enumerate(text_lines(path, text_encoding(path, request.options.encoding)), 1)
        found = {f"{path}:{number}": Sentence(line.strip()) for number, line in lines if line.strip()}
        return Manifest("Lines", list(found.values()), list(found), origin=str(value))
    return replace(_from_path(value, request, stack), origin=str(value))


def _names_a_file(text: str) -> bool:
    """A misspelt file's name must not be classified as a sentence, and a word that names a folder must be."""
    return os.path.isfile(text) or bool(re.fullmatch(r"\S+\.\w{2,7}|\S*/\S*", text))  # noqa: PTH113


def _from_path(given: str | os.PathLike[str], request: Request, stack: ExitStack) -> Manifest:
    name, path = os.fspath(given), Path(given)
    ending = files.ending_of(path.name)
    if ending and ending != ".npy" and not path.is_dir():  # even if it is missing: all such files are listed together
        return Manifest("File", [path.expanduser() if name.startswith("~/") else path], [name])
    from capsnet.data.dataset.loading import discover  # with every format's reader, which a plain file does without

    found, _ = discover(given, request, stack)
    if not (isinstance(found.items, Arrays) or found.holds_text):
        if path.is_dir():
            return replace(found, names=[str(path / inner) for inner in found.names])
        return replace(found, names=[name]) if found.items == [path.absolute()] else found
    if found.from_table or not isinstance(found.items, Arrays):
        return replace(found, names=[str((path if path.is_dir() else path.parent) / n) for n in found.names])
    first, *others = found.items.blocks
    if not others and (batch := _as_batch(first, request)) is not first:
        return Manifest(found.format, Arrays([batch]), [name])
    return replace(found, names=[name + ("" if n.startswith("[") else ":") + n for n in found.names])


def _as_batch(array: Array, request: Request) -> Array:
    """The array, with a batch axis added if it makes sense only as one sample."""
    model, options = request.model, request.options
    if model is None or array.ndim == 0:
        return array
    as_batch, as_one = (match_layout(shape, model, options, None) for shape in (array.shape[1:], array.shape))
    exact = (model.shape, model.source_shape)
    if as_one and (not as_batch or (as_one.arranged_shape in exact and as_batch.arranged_shape not in exact)):
        return array[None]
    return array


def _merged(manifests: Iterable[Manifest]) -> Iterator[Manifest]:
    """Neighbouring files become one part, so that one message lists all that are unreadable."""
    for dense, run in groupby(
        manifests, key=lambda manifest: isinstance(manifest.items, Arrays) or manifest.holds_text
    ):
        parts = list(run)
        if dense or len(parts) == 1:
            yield from parts
        else:
            yield _joined(parts, [item for part in parts if not isinstance(part.items, Arrays) for item in part.items])


def _joined(parts: list[Manifest], items: list[Any]) -> Manifest:
    names, warnings = [n for part in parts for n in part.names], [w for part in parts for w in part.warnings]
    return Manifest("Inputs", items, names, warnings=warnings, origin="the inputs")


def read_image(path: str | os.PathLike[str]) -> "Tensor":
    """Read an image file, turned upright and with any transparency composited.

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
        if not np.isfinite(raw.values).all():
            raise UnreadableError("holds NaN or infinite values")
    except UnreadableError as error:
        raise CapsnetError(f"Cannot read {path}: {error}.") from error
    return as_tensor(np.ascontiguousarray(to_unit_range(raw.values)))
