"""Linear resampling with antialiasing, for any number of axes.

Only elementwise float32 arithmetic is used, in a fixed order, so a sample comes out bit for bit the same alone, in a
batch and on another machine. Fingerprints rely on that.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from capsnet.data.store import Array


def resample(values: Array, size: Sequence[int], steps: Sequence[float] | None = None) -> Array:
    """Resample the last `len(size)` axes.

    Without `steps` the input is stretched to fill the output. With them, output points lie `steps` input points apart,
    the two centres coincide, and what falls outside the input takes the input's lowest value.
    """
    background = None if steps is None else values.min()
    for index, length in enumerate(size):
        axis = values.ndim - len(size) + index
        old = values.shape[axis]
        step = old / length if steps is None else steps[index]
        if old == length and math.isclose(step, 1, rel_tol=1e-4):
            continue
        sources, weights, outside = taps(old, length, step)
        # `take` copies all of an array that is not contiguous, so the axes are put in the order of its memory.
        order = np.argsort(-np.abs(values.strides), kind="stable")
        stored, at = np.ascontiguousarray(values.transpose(order)), int(order.argsort()[axis])
        total = _weighted_sums(stored, at, sources, weights).transpose(order.argsort())
        if background is not None:
            total[(slice(None),) * axis + (outside,)] = background
        values = total
    return values


def _weighted_sums(values: Array, axis: int, sources: Array, weights: Array) -> Array:
    total = np.zeros((*values.shape[:axis], sources.shape[1], *values.shape[axis + 1 :]), np.float32)
    term, along_axis = np.empty_like(total), (-1,) + (1,) * (values.ndim - axis - 1)
    for source, weight in zip(sources, weights, strict=True):
        term[...] = values.take(source, axis)
        total += np.multiply(term, weight.reshape(along_axis), out=term)
    return total


@lru_cache(maxsize=256)
def taps(old: int, new: int, step: float) -> tuple[Array, Array, Array]:
    """For each output point: the input points under its triangle filter, their weights, and whether it lies outside."""
    centres = (np.arange(new) - (new - 1) / 2) * step + (old - 1) / 2
    outside = np.abs(centres - (old - 1) / 2) > old / 2
    centres = np.clip(centres, -0.5, old - 0.5)
    radius = min(max(step, 1.0), old)
    sources = np.floor(centres - radius).astype(np.int64) + 1 + np.arange(math.ceil(2 * radius))[:, None]
    weights = np.maximum(0, 1 - np.abs(sources - centres) / radius) * ((sources >= 0) & (sources < old))
    return np.clip(sources, 0, old - 1), (weights / weights.sum(axis=0)).astype(np.float32), outside
