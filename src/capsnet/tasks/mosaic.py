"""Laying parts of images side by side, so that a network takes them all in one pass."""

import math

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


def islands_around(near: Array, margin: int) -> tuple[Array, Array]:
    """The cells within `margin` of those that are `near`, numbered by island from 1, and each island's box."""
    from scipy import ndimage

    islands, _ = ndimage.label(ndimage.maximum_filter(near, 2 * margin + 1))
    boxes = [(xs.start, ys.start, xs.stop, ys.stop) for ys, xs in ndimage.find_objects(islands)]
    return islands, np.array(boxes, int).reshape(-1, 4)
