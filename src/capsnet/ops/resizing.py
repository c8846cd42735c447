"""Resizing an image of bytes as Pillow does: along its rows and then down its columns, rounding after each.

One kernel does both. It filters as many rows at a time as a vector has lanes, which leaves its result transposed.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Code, Kernel, Value, Variable, transposed_square
from capsnet.ops.jit.runtime import parts_for, recycled, scratch

HALF = 0.5 + 2**-13  # so that a sum that is a half but for rounding goes up, in whatever order it is taken
_GRAIN = 100_000  # numbers that are worth waking a thread for


class Filter(NamedTuple):
    """For each of N outputs along an axis, the T inputs that it is made of, in order, and their weights."""

    sources: Tensor  # (N, T), int64
    weights: Tensor  # (N, T), float32


def resized(pixels: Tensor, down: Filter, across: Filter) -> Tensor:
    """uint8 (H, W, C) on the CPU, to float32 in 0..1, with as many rows and columns as the filters have outputs."""
    top, bottom = int(down.sources[0, 0]), int(down.sources[-1, -1]) + 1
    columns = filtered(pixels[top:bottom], across, torch.uint8).view(-1, bottom - top, 1)
    result = filtered(columns, down._replace(sources=down.sources - top), torch.float32)
    return result.view(len(result), -1, pixels.shape[2])


def reference(rows: Tensor, along: Filter, dtype: torch.dtype) -> Tensor:
    sums = ((rows[:, along.sources] * along.weights.unsqueeze(2)).sum(2) + HALF).floor().permute(1, 2, 0).contiguous()
    return sums.byte() if dtype == torch.uint8 else sums / 255


def filtered(rows: Tensor, along: Filter, dtype: torch.dtype) -> Tensor:
    """Rows of bytes (R, W, C) to columns (N, C, R), as bytes or as floats in 0..1."""
    (count, width, channels), (outputs, taps) = rows.shape, along.sources.shape
    if min(count, width * channels) < LANES:
        return reference(rows, along, dtype)
    span = int(along.sources[0, 0]) * channels, (int(along.sources[-1, -1]) + 1) * channels
    result, parts = recycled((outputs, channels, count), dtype), parts_for(count * (span[1] - span[0]), _GRAIN)
    lines = scratch("resizing", (parts * width * channels * LANES,))
    tensors = [x.contiguous() for x in (rows, *along)]
    _kernel(channels, dtype)(parts, count, width * channels, *span, outputs, taps, *tensors, lines, result)
    return result


@cache
def _kernel(channels: int, dtype: torch.dtype) -> Kernel:
    """The last square of each axis overlaps the one before it, and writes the same values again."""
    code, octets = Code(torch.float32, LANES), f"<{LANES} x i8>"
    count, pitch, start, stop, outputs, taps = (code.integer() for _ in range(6))
    rows, sources, weights = code.array().pointer, code.table(), code.array()
    lines, result = code.array(LANES).at(code.part * pitch), code.array()

    def address(array: Value, offset: Value) -> Value:
        return code.emit("ptr", f"getelementptr i8, {array}, {offset}")

    for block in code.loop(*code.share((count + (LANES - 1)) // LANES)):
        top = (block * LANES).at_most(count - LANES)
        for wanted in code.loop(start, stop, LANES):
            left = wanted.at_most(pitch - LANES)
            square = [
                code.emit(octets, f"load {octets}, {address(rows, (top + n) * pitch + left)}, align 1")
                for n in range(LANES)
            ]
            floats = [code.emit(code.vector(), f"uitofp {row} to {code.vector()}") for row in square]
            for n, column in enumerate(transposed_square(floats)):
                lines[left + n] = column
        for output in code.loop(0, outputs):
            sums = [Variable(code.constant(HALF)) for _ in range(channels)]
            for tap in code.loop(output * taps, (output + 1) * taps):
                line, weight = lines.at(sources[tap] * channels), weights.repeated(tap)
                for channel, total in enumerate(sums):
                    total.value += weight * line[channel]
            for channel, total in enumerate(sums):
                place = (output * channels + channel) * count + top
                if dtype == torch.uint8:
                    values = code.emit(octets, f"fptoui {total.value} to {octets}")
                    code.lines.append(f"store {values}, {address(result.pointer, place)}, align 1")
                else:
                    result[place] = total.value.call("floor") / 255
    return code.compile()
