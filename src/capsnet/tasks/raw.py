"""For a graph that takes one image or volume as it is: its input, its resizing, and real inputs to check it on."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capsnet.data.dataset.inputs import each_input
from capsnet.data.formats.manifest import Request
from capsnet.data.io.raw import RawSample
from capsnet.data.options import DataOptions
from capsnet.data.preprocess.preprocessing import Preprocessing
from capsnet.data.store import Array
from capsnet.errors import CapsnetError
from capsnet.ops.internals import promise
from capsnet.ops.resizing import HALF
from capsnet.tasks.forward import TrainedModel

_TRIED = 8  # inputs
_TOGETHER = 12  # rows of a resized image that come from one matrix product


def fixed_size(size: str | int | Sequence[int] | None, preprocessing: Preprocessing) -> tuple[int, ...] | None:
    if size is None:
        return None
    rank, text = len(preprocessing.shape) - 1, "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    sides = DataOptions(size=text).sizes or ()
    if len(sides) not in (1, rank):
        raise CapsnetError(
            f"--size is {text}, but the model takes {preprocessing.kind}s. Give {'ZxHxW'[6 - 2 * rank :]}."
        )
    return sides * (rank // len(sides))


def traced_input(preprocessing: Preprocessing, size: tuple[int, ...] | None) -> tuple[Tensor, dict[int, str]]:
    """One input (1, ..., C), with its free axes. At any size, an image may be grey or in colour."""
    channels, rank = preprocessing.shape[0], len(preprocessing.shape) - 1
    axes = {} if size else dict(enumerate(("depth", "height", "width")[-rank:], 1))
    if not size and rank == 2 and channels in (1, 3):
        channels, axes[3] = 3, "channels"
    # A free side is odd, or the exporter would take it to be a multiple of the network's strides for ever.
    return torch.from_numpy(np.zeros((1, *(size or (37, 101, 131)[-rank:]), channels), preprocessing.dtype)), axes


def as_input(values: Array) -> Array:
    """From (C, ...)."""
    return np.ascontiguousarray(np.moveaxis(values, 0, -1)[None])


def grey(x: Tensor, shares: Sequence[float]) -> Tensor:
    """Grey or coloured values (..., C) as (..., 1): the mean of the colours, weighted by their `shares`."""
    weights = torch.tensor(shares).index_select(0, torch.arange(x.shape[-1])).unsqueeze(1)
    return (x.flatten(0, -2) @ (weights / weights.sum())).view(*x.shape[:-1], 1)


def repeated(x: Tensor, channels: int) -> Tensor:
    """Values (C, ...) with so many channels, if they have those or only one."""
    return x.index_select(0, torch.arange(channels).minimum(torch.full((), x.shape[0] - 1)))


def scaled_side(side: int, scale: float | Tensor) -> int:
    """`round(side * scale)` and at least 1, also where only the running graph will know it."""
    if isinstance(side, int) and isinstance(scale, float):
        return max(1, round(side * scale))
    exact = torch.full((), side).double() * torch.as_tensor(scale, dtype=torch.float64)
    length: Any = exact.round().clamp(min=1).long().item()
    promise(length >= 1)
    return length


def resampled(x: Tensor, size: Sequence[int], *, rounded: bool = False) -> Tensor:
    """Values (..., C) as (C, *size), by the triangle filter that `predict` uses.

    ONNX has such a filter, but TensorRT and OpenCV do not. It gives floats, or if `rounded` bytes, as Pillow does.
    """
    x = x.movedim(-1, 0)
    for length in reversed(size):
        old, x = x.shape[-1], x.movedim(-1, 0)  # whole rows are far quicker to gather than single values
        if isinstance(old, int) and isinstance(length, int) and old == length:
            continue
        # Places are in units of 1 / (2 length) of a pixel, so that they are whole numbers.
        radius, blocks = 2 * torch.sym_max(old, length), (length + _TOGETHER - 1) // _TOGETHER
        targets = torch.arange(blocks * _TOGETHER).minimum(torch.full((), length - 1)).view(-1, _TOGETHER, 1)
        centres, count = (2 * targets + 1) * old, (radius + (_TOGETHER - 1) * old + length - 1) // length + 1
        promise(count >= 2)
        first = (centres[:, :1] - radius + length).clamp(min=0).div(2 * length, rounding_mode="trunc")
        sources = first + torch.arange(count)
        weights = ((radius - ((2 * sources + 1) * length - centres).abs()).clamp(min=0) * (sources < old)).float()
        rows = x.flatten(1).index_select(0, sources.minimum(torch.full((), old - 1)).flatten()).float()
        sums = (weights / weights.sum(2, keepdim=True)) @ rows.unflatten(0, (blocks, count))
        sums = (sums + HALF).byte() if rounded else sums
        x = sums.flatten(0, 1).index_select(0, torch.arange(length)).unflatten(1, x.shape[1:])
    return x.movedim(-1, 0) if rounded else x.movedim(-1, 0).float()


def real_inputs(trained: TrainedModel, image: Any) -> Iterator[tuple[str, RawSample]]:
    """A few of those that `image` names, or else of the training data, in the type that the graph takes."""
    made, items = trained.preprocessing, image
    with ExitStack() as stack:
        if image is None and not (items := _training_items(trained, stack)):
            return
        for given in islice(each_input(items, made, read=lambda raw, _: made.in_own_units(raw)), _TRIED):
            if given.error and image is not None:
                raise given.failure()
            if not given.error:
                values = given.values.values
                values = np.rint(values.clip(0, 255)) if made.dtype == np.uint8 != values.dtype else values
                name = (
                    given.name
                    if isinstance(given.item, Path)
                    else f"a {'training' if image is None else 'given'} input"
                )
                yield name, RawSample(values.astype(made.dtype), given.values.spacing)


def _training_items(trained: TrainedModel, stack: ExitStack) -> list[Any]:
    """None, if the data has gone or would have to be downloaded."""
    from capsnet.data.catalogue.sets import is_at_hand
    from capsnet.data.dataset.loading import discover

    with suppress(CapsnetError):
        if trained.origin and is_at_hand(trained.origin):
            options: Any = {"task": trained.task, **trained.columns}
            request = Request(DataOptions(**options), model=trained.preprocessing, classes=trained.classes)
            items = discover(trained.origin, request, stack)[0].each_item()
            return list(items[:: len(items) // _TRIED + 1])
    return []


def window(values: Array, size: Iterable[int], centre: Iterable[float]) -> Array:
    """The part of values (C, ...) of this size that lies nearest around `centre`. If they are smaller, edges repeat."""
    for axis, (side, middle) in enumerate(zip(size, centre, strict=True), 1):
        room = values.shape[axis] - side
        start = int(np.clip(middle - side / 2, min(room, 0), max(room, 0)))
        values = values.take(np.arange(start, start + side), axis, mode="clip")
    return values
