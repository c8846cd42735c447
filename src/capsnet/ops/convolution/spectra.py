"""The three steps of the transform path, on tensors: to a spectrum, the products, and back. This imports numba.

A spectrum is (products, rows, channels), in a work buffer that is valid until the next one with its role is made. Its
rows are tiles, or for the weights the channels of the other side.
"""

import math
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from capsnet.ops.convolution import tiles
from capsnet.ops.convolution.lines import compile_line
from capsnet.ops.convolution.matmul import Indexed, multiply_each, offsets, small_parts
from capsnet.ops.convolution.panels import PANEL
from capsnet.ops.convolution.shape import Sizes
from capsnet.ops.convolution.tiling import Tiling
from capsnet.ops.cpu.buffers import scratch

Role = Literal["inputs", "taps", "outputs"]

_GRAIN = 20_000  # numbers in a spectrum that are worth waking a thread for
_STREAMED = 2**22  # numbers in a spectrum that would leave the caches before it is read


def empty(role: Role, tiling: Tiling, rows: int, channels: int, dtype: torch.dtype) -> Tensor:
    # Long pitches are odd numbers of panels, since a power of two would crowd everything into a few sets of the cache.
    panels = -(-channels // PANEL)
    panels |= panels > 4
    pitch = (rows * panels | 1) * PANEL
    buffer = scratch(f"convolution {role}", (tiling.products, pitch), dtype)
    return buffer.as_strided((tiling.products, rows, channels), (pitch, panels * PANEL, 1))


def spread(role: Role, tiling: Tiling, phase: Sizes, values: Tensor, rows: range, *, relu: bool = False) -> Tensor:
    """The spectrum of some of the tiles of `values`, which is (samples, channels, *size)."""
    spectrum = empty(role, tiling, len(rows), values.shape[1], values.dtype)
    streaming = spectrum.numel() >= _STREAMED
    grid = _grid(role, tiling, phase, values.stride()[2:], values.dtype, back=False, streaming=streaming)
    tiles.spread(*_arguments(role, tiling, grid, values, rows, spectrum), relu, streaming)
    return spectrum


def collect(
    role: Role, tiling: Tiling, phase: Sizes, spectrum: Tensor, values: Tensor, rows: range,
    *, add: bool = False, bias: Tensor | None = None, gate: Tensor | None = None,
) -> None:  # fmt: skip
    """Write the tiles of `values` from their spectrum. Only where the gate is positive, if there is one."""
    run = tiling.tiles if role == "inputs" else 1
    options = (values if bias is None else bias, bias is not None, values if gate is None else gate, gate is not None)
    grid = _grid(role, tiling, phase, values.stride()[2:], values.dtype, back=True, streaming=False)
    tiles.collect(*_arguments(role, tiling, grid, values, rows, spectrum), run, add, *options)


def multiply(tiling: Tiling, phase: Sizes, a: Tensor, b: Tensor, c: Tensor, *, add: bool = False) -> None:
    """c = a @ b, or c += a @ b, for the products that the phase takes part in."""
    (_, rows, depth), (pitch, row, column) = a.shape, a.stride()
    left = Indexed(a, offsets((rows,), (row,)), offsets((depth,), (column,)), pitch)
    if c.shape[2] % PANEL:  # the buffers hold whole panels, which are quicker to read and to write
        b, c = (x.as_strided((*x.shape[:2], -(-x.shape[2] // PANEL) * PANEL), x.stride()) for x in (b, c))
    multiply_each(_products(tiling, phase), left, b, c, add=add)


def _arguments(
    role: Role, tiling: Tiling, grid: Tensor, values: Tensor, rows: range, spectrum: Tensor
) -> tuple[Any, ...]:
    """What both kernels take."""
    parts, strides = small_parts(spectrum.numel(), _GRAIN), values.stride()
    return (
        parts,
        scratch("convolution tiles", (parts, 3, tiling.products, PANEL), values.dtype),
        values.new_empty((parts, tiling.products, tiles.FIELDS), dtype=torch.int64),
        grid, len(tiling.axes), tiling.products, 1 if role == "taps" else tiling.tiles,
        values, *strides[:2], values.shape[1], rows.start, rows.stop, spectrum, *spectrum.stride()[:2],
    )  # fmt: skip


@lru_cache(maxsize=4096)
def _grid(
    role: Role, tiling: Tiling, phase: Sizes, strides: Sizes, dtype: torch.dtype, *, back: bool, streaming: bool
) -> Tensor:
    """The table that `tiles` describes, with leading axes of one position to make three."""
    columns: list[Sizes] = [(0, 1, 1, 0, 1, 1, 1, 1, 1, 1, 0)] * (3 - len(phase))
    for axis, start, stride in zip(tiling.axes, phase, strides, strict=True):
        taps, first = axis.taps(start), start - axis.padding
        *placement, span = {
            "inputs": (first, axis.stride, axis.used, stride, axis.tile, axis.tiles, axis.tile + taps - 1),
            "taps": (start, axis.stride, axis.kernel, stride, taps, 1, taps),
            "outputs": (0, 1, axis.outputs, stride, axis.tile, axis.tiles, axis.tile),
        }[role]
        matrix = getattr(axis.algorithm, role)[: axis.products(start), :span]
        before, after = matrix.shape if back else matrix.T.shape
        line = compile_line(
            matrix, back, 8 * dtype.itemsize, streaming and len(columns) == 2
        )  # the last axis writes the spectrum
        columns.append((*placement, span, axis.products(0), before, after, line))
    return torch.from_numpy(np.array(columns, dtype=np.int64).T.copy())


@lru_cache(maxsize=1024)
def _products(tiling: Tiling, phase: Sizes) -> Tensor:
    """A phase with one tap fewer along an axis lacks the last product there."""
    sizes = tuple(axis.products(start) for axis, start in zip(tiling.axes, phase, strict=True))
    return offsets(sizes, tuple(math.prod(tiling.box[axis + 1 :]) for axis in range(len(sizes))))
