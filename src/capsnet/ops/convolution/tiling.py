"""The plan of the transform path: the tile and the algorithm along each axis, and the sizes of the blocks."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

from capsnet.ops.convolution.algorithms import MOST_REAL_POINTS, Algorithm, algorithm
from capsnet.ops.convolution.shape import Shape, Sizes

MOST_TAPS = 32  # in one phase, along one axis
MOST_ERROR_GROWTH = 12.0
WIDTH = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16  # of a panel, known without loading numba

_TILES = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32)
_CACHED_NUMBERS = 2**21  # in one spectrum, so that the three in use fit a last-level cache
_FEWEST_BLOCK_TILES = 144  # even if they do not fit, since the weights are transformed again for each block
_MOST_NUMBERS = 2**23  # in one spectrum, before the input channels go in blocks too
_MOVE = WIDTH // 2  # multiply-adds that take as long as moving a number to or from a tile


class Axis(NamedTuple):
    """One axis of the map, cut into tiles of `tile` outputs."""

    size: int
    kernel: int
    stride: int
    padding: int
    outputs: int
    tile: int = 1
    pairs: int = 0

    @property
    def tiles(self) -> int:
        return -(-self.outputs // self.tile)

    @property
    def used(self) -> int:
        """How many inputs come before those that no output reaches."""
        return max(0, min(self.size, (self.outputs - 1) * self.stride + self.kernel - self.padding))

    @property
    def phases(self) -> range:
        return range(min(self.stride, self.kernel))

    @property
    def algorithm(self) -> Algorithm:
        return algorithm(self.tile, self.taps(0), self.pairs)

    def taps(self, phase: int) -> int:
        return -(-(self.kernel - phase) // self.stride)

    def products(self, phase: int) -> int:
        return self.tile + self.taps(phase) - 1 + self.pairs


@dataclass(frozen=True, eq=False)
class Tiling:
    shape: Shape
    axes: tuple[Axis, ...]

    @cached_property
    def tiles(self) -> int:
        """The number of tiles in a sample."""
        return math.prod(axis.tiles for axis in self.axes)

    @cached_property
    def count(self) -> int:
        """The number of tiles in the batch."""
        return self.shape.batch * self.tiles

    @cached_property
    def box(self) -> Sizes:
        """The number of products along each axis."""
        return tuple(axis.products(0) for axis in self.axes)

    @cached_property
    def products(self) -> int:
        return math.prod(self.box)

    @cached_property
    def phases(self) -> tuple[Sizes, ...]:
        return tuple(itertools.product(*(axis.phases for axis in self.axes)))

    @cached_property
    def block_tiles(self) -> int:
        widest = max(self.shape.in_channels, self.shape.out_channels)
        return _even_share(self.count, max(_FEWEST_BLOCK_TILES, _CACHED_NUMBERS // (self.products * widest)), 6)

    @cached_property
    def block_channels(self) -> int:
        longest = max(self.shape.out_channels, self.block_tiles)
        return _even_share(self.shape.in_channels, max(32, _MOST_NUMBERS // (self.products * longest)), 32)

    @cached_property
    def steps(self) -> int:
        """How many times a pass multiplies spectra."""
        return len(self.phases) * -(-self.count // self.block_tiles) * -(-self.shape.in_channels // self.block_channels)

    @cached_property
    def cost(self) -> float:
        """The time of a forward pass, or of either gradient, in multiply-adds."""
        channels, outputs = self.shape.in_channels, padded(self.shape.out_channels)
        products = [sum(map(axis.products, axis.phases)) for axis in self.axes]
        taps = [axis.kernel for axis in self.axes]
        spans = [axis.kernel + len(axis.phases) * (axis.tile - 1) for axis in self.axes]
        depths = [axis.taps(0) for axis in self.axes]
        tile = [axis.tile for axis in self.axes]
        blocks = -(-self.count // self.block_tiles)
        return (
            self.count * math.prod(products) * (channels + 4) * outputs
            + self.count * padded(channels) * _carrying(spans, products, [a.tile + a.taps(0) - 1 for a in self.axes])
            + self.count * outputs * _carrying(tile, list(self.box), tile)
            + blocks * channels * outputs * (_carrying(taps, products, depths) + _MOVE * math.prod(taps))
        )


def can_transform(kernel: Sequence[int], stride: Sizes) -> bool:
    return all(taps <= MOST_TAPS * step for taps, step in zip(kernel, stride, strict=True))


@lru_cache(maxsize=256)
def plan(shape: Shape) -> Tiling:
    """The cheapest tiling that is accurate enough."""
    axes = map(Axis, shape.size, shape.kernel, shape.stride, shape.padding, shape.out_size)
    tilings = (
        Tiling(shape, tuple(axis for axis, _ in choice))
        for choice in itertools.product(*map(_candidates, axes))
        if math.prod(growth for _, growth in choice) <= MOST_ERROR_GROWTH
    )
    return min(tilings, key=lambda tiling: tiling.cost)


def padded(channels: int) -> int:
    """Kernels work on whole panels of channels."""
    return -(-channels // WIDTH) * WIDTH


def _candidates(axis: Axis) -> list[tuple[Axis, float]]:
    """The ways to cut an axis, each with its growth of rounding errors."""
    taps, choices = axis.taps(0), [axis]
    for tile in _TILES:
        if taps > 1 and tile <= max(8, 2 * taps) and axis._replace(tile=tile).tiles < choices[-1].tiles:
            span = tile + taps - 1
            fewest = max(0, -(-(span - MOST_REAL_POINTS) // 2))
            choices += [axis._replace(tile=tile, pairs=pairs) for pairs in range(fewest, fewest + 1 + (span > 5))]
    return [(choice, choice.algorithm.error_growth) for choice in choices]


def _carrying(positions: list[int], products: list[int], depths: list[int]) -> int:
    """The cost of taking one channel of a tile to its spectrum, one axis after another."""
    cost = _MOVE * (math.prod(positions) + math.prod(products))
    for axis, depth in enumerate(depths):
        cost += math.prod(products[: axis + 1]) * math.prod(positions[axis + 1 :]) * (depth + 3)
    return cost


def _even_share(count: int, most: int, multiple: int) -> int:
    """The size of equal blocks of about `most` or fewer."""
    blocks = -(-count // most)
    return -(-count // (blocks * multiple)) * multiple
