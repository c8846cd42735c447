"""Resizing an image of bytes into floats, down its columns and then along its rows, with no copy in between."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Code, Kernel, total
from capsnet.ops.jit.runtime import parts_for, recycled, scratch

_GRAIN = 20_000  # pixels that are worth waking a thread for
_MOST_TAPS = 64  # which are unrolled


class Filter(NamedTuple):
    """For each of N outputs along an axis, the T inputs that it is made of, and their weights."""

    sources: Tensor  # (N, T), int64
    weights: Tensor  # (N, T), float32


def reference(pixels: Tensor, down: Filter, across: Filter) -> Tensor:
    rows = sum(pixels[own].float() * weights[:, None, None] for own, weights in zip(*(x.T for x in down), strict=True))
    return (torch.as_tensor(rows)[:, across.sources] * across.weights[..., None]).sum(2)


def resized(pixels: Tensor, down: Filter, across: Filter) -> Tensor:
    """uint8 (H, W, C) on the CPU, to float32 with as many rows and columns as the filters have outputs."""
    (_, width, channels), (rows, taps), (columns, others) = pixels.shape, down.sources.shape, across.sources.shape
    if width * channels < LANES or max(taps, others) > _MOST_TAPS:
        return reference(pixels, down, across)
    result, parts = recycled((rows, columns, channels), torch.float32), parts_for(rows * columns, _GRAIN)
    first, last = (int(end) for end in across.sources.aminmax())
    tensors = [x.contiguous() for x in (pixels, *down, *across)]
    sizes = rows, columns, width * channels, first * channels, (last + 1) * channels
    _kernel(channels, taps, others)(parts, *sizes, *tensors, scratch("resizing", (parts, width * channels)), result)
    return result


@cache
def _kernel(channels: int, taps_down: int, taps_across: int) -> Kernel:
    code, octets = Code(torch.float32, LANES), f"<{LANES} x i8>"
    (rows, columns, pitch, start, stop), pixels = [code.integer() for _ in range(5)], code.array().pointer
    (above, down), (beside, across) = [(code.table(), code.array()) for _ in range(2)]
    line, result = code.array().at(code.part * pitch), code.array(step=channels)
    for row in code.loop(*code.share(rows)):
        taps = [(above[row * taps_down + t] * pitch, down.repeated(row * taps_down + t)) for t in range(taps_down)]
        for wanted in code.loop(start, stop, LANES):
            place, terms = wanted.at_most(pitch - LANES), []  # the last vector overlaps the one before it
            for offset, weight in taps:
                address = code.emit("ptr", f"getelementptr i8, {pixels}, {offset + place}")
                values = code.emit(octets, f"load {octets}, {address}, align 1")
                terms.append(weight * code.emit(code.vector(), f"uitofp {values} to {code.vector()}"))
            line[place] = total(terms)
        for column in code.loop(0, columns):
            sources, weights = beside.at(column * taps_across), across.at(column * taps_across)
            terms = [
                line.read(sources[t] * channels, channels) * weights.repeated(t, 1, channels)
                for t in range(taps_across)
            ]
            result[row * columns + column] = sum(terms[1:], terms[0])
    return code.compile()
