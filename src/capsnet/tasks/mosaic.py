"""Laying parts of images side by side, so that a network takes them all in one pass."""

import math
import re

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from capsnet.data.store import Array


def packed(sizes: Array) -> Array:
    """The left and top of rectangles with these widths and heights. Each goes as high as it can, the tallest first."""
    unit = np.gcd.reduce(sizes[:, 0])
    widths, places = sizes[:, 0] // unit, np.zeros_like(sizes)
    bottoms = np.zeros(max(widths.max(), int(0.7 * math.sqrt(sizes.prod(1).sum()) / unit)), int)
    for index in np.argsort(-sizes[:, 1], kind="stable"):
        tops = sliding_window_view(bottoms, widths[index]).max(1)
        left = tops.argmin()
        places[index], bottoms[left : left + widths[index]] = (left * unit, tops[left]), tops[left] + sizes[index, 1]
    return places


def grown(cells: Array, steps: int) -> Array:
    """A grid (..., rows, columns) in which each True has spread so many cells every way."""
    cells = cells.copy()
    for along in [cells, cells.swapaxes(-1, -2)] * steps:
        along[..., 1:] |= along[..., :-1].copy()
        along[..., :-1] |= along[..., 1:].copy()
    return cells


def boxes_around(cells: Array) -> Array:
    """The left, top, right and bottom (N, 4) of boxes that hold every True and share no cell, by cutting along gaps."""
    pending, boxes = [(0, 0, cells.shape[1], len(cells))], list[tuple[int, int, int, int]]()
    while pending:
        left, top, right, bottom = box = pending.pop()
        within = cells[top:bottom, left:right]
        columns, rows = _runs(within.any(0), left), _runs(within.any(1), top)
        parts = [(x0, y0, x1, y1) for x0, x1 in columns for y0, y1 in rows]
        (boxes if parts == [box] else pending).extend(parts)
    return np.array(boxes, np.int64).reshape(-1, 4)


def _runs(line: Array | np.bool_, start: int) -> list[tuple[int, int]]:
    return [(start + run.start(), start + run.end()) for run in re.finditer(b"\1+", line.tobytes())]
