"""A small convolution whose weights no longer change, with its bias and a ReLU, in one kernel.

It takes a few tiles at a time through Winograd's algorithm, so that their spectra never leave the cache. That needs a
quarter of the multiplications for a 3×3 kernel, and two fifths for a 4×4 one with a stride of 2. The weights' spectrum
is made once. A first layer has too few channels for this, and is summed directly.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.ops.checks import is_autocasting
from capsnet.ops.convolution.tiling import Algorithm, Matrix, algorithm
from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Array, Code, Kernel, Value, Variable
from capsnet.ops.jit.runtime import parts_for, recycled, scratch
from capsnet.ops.operators import has_cpu_kernels

_TILE = 4  # outputs along each side
_BLOCK, _ROWS = 12, 6  # tiles that are taken through together, and how many of them share each weight that is loaded
_MOST_VECTORS = LANES // 4  # of sums for each of those, which with the operands fill the registers
_FEWEST_LANES, _MOST_DIRECT = 8, 4  # channels
_USUAL_WORK = 2**19  # numbers. Asking for one size saves making a view for each layer
_GRAIN = 2**20  # multiply-adds of the direct sum that are worth waking a thread for


class Layer(NamedTuple):
    """All that a kernel is compiled for."""

    in_channels: int
    out_channels: int
    kernel: int
    stride: int

    @property
    def is_direct(self) -> bool:
        return self.in_channels <= _MOST_DIRECT

    @property
    def algorithm(self) -> Algorithm:
        """A strided convolution is an unstrided one over its phases, which count as further channels."""
        return algorithm(_TILE, self.kernel // self.stride, 0)

    @property
    def span(self) -> int:
        return _TILE + self.kernel // self.stride - 1

    @property
    def depth(self) -> int:
        return self.stride**2 * self.in_channels

    @property
    def panel(self) -> int:
        """The output channels that are summed together."""
        lanes = _lanes(self.out_channels)
        return lanes * max(n for n in range(1, _MOST_VECTORS + 1) if self.out_channels % (n * lanes) == 0)


class FrozenConvolution:
    """relu(conv2d(x, weight, bias)) for inference, with a padding of (kernel - 1) // 2."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int) -> None:
        self.weight, self.bias = weight.contiguous(memory_format=torch.channels_last), bias.contiguous()
        self.layer = layer = Layer(weight.shape[1], len(weight), weight.shape[2], stride)
        vectors = layer[1:2] if layer.is_direct else layer[:2]
        fits = layer[2:] in ((3, 1), (4, 2)) and min(map(_lanes, vectors)) >= _FEWEST_LANES
        self.laid_out = _laid_out(weight, layer) if fits and weight.is_cpu and weight.dtype == torch.float32 else None

    def __call__(self, x: Tensor) -> Tensor:
        layer, (batch, channels, height, width) = self.layer, x.shape
        fits = x.dtype == torch.float32 and channels == layer.in_channels and min(height, width) >= layer.stride
        if self.laid_out is None or not (fits and has_cpu_kernels(x)) or is_autocasting(x.device):
            return self.reference(x)
        x, rows, columns = x.permute(0, 2, 3, 1), height // layer.stride, width // layer.stride
        y = recycled((batch, rows, columns, layer.out_channels), x.dtype)
        tiles, weights = batch * -(-rows // _TILE) * -(-columns // _TILE), (self.laid_out, self.bias)
        parts = parts_for(batch * rows * columns * self.weight.numel(), _GRAIN)
        if layer.is_direct:
            _direct(layer)(parts, batch, height, width, functional.pad(x, (0, 0, 1, 1, 1, 1)).contiguous(), y, *weights)
        else:
            work = scratch("frozen convolution", (max(parts * _work_size(layer), _USUAL_WORK),))
            _winograd(layer)(parts, tiles, height, width, x.contiguous(), y, *weights, work)
        return y.permute(0, 3, 1, 2)

    def reference(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, self.weight, self.bias, self.layer.stride, (self.layer.kernel - 1) // 2).relu_()


def _lanes(channels: int) -> int:
    return math.gcd(channels, LANES)


def _laid_out(weight: Tensor, layer: Layer) -> Tensor:
    """In the order in which the kernel reads it: (products, panels, depth, a panel's channels)."""
    if layer.is_direct:
        spectrum = weight.permute(2, 3, 1, 0).flatten(0, 2)[None]
    else:
        by_phase = weight.double().unflatten(3, (-1, layer.stride)).unflatten(2, (-1, layer.stride))
        taps = torch.from_numpy(layer.algorithm.taps)
        spectrum = torch.einsum("py,qx,ocyaxb->pqabco", taps, taps, by_phase).flatten(2, 4).flatten(0, 1).float()
    return spectrum.unflatten(2, (-1, layer.panel)).transpose(1, 2).contiguous()


def _work_size(layer: Layer) -> int:
    """For one part: the spectra of a block's inputs and outputs, a pixel of zeros, and one that nobody reads."""
    return (layer.span**2 * _BLOCK + 1) * (layer.depth + layer.out_channels)


@cache
def _direct(layer: Layer) -> Kernel:
    """For an input that is already padded. Neighbouring pixels share each weight, and the last are repeated."""
    code, (channels, outputs, kernel, stride) = Code(torch.float32, _lanes(layer.out_channels)), layer
    (batch, height, width), (x, y, weights, bias) = [code.integer() for _ in range(3)], [code.array() for _ in range(4)]
    rows, columns, pitch = height // stride, width // stride, (width + 2) * channels
    vectors = range(0, layer.panel, code.lanes)
    for row in code.loop(*code.share(batch * rows)):
        line = x.at((row // rows * (height + 2) + row % rows * stride) * pitch)
        for first in code.loop(0, outputs, layer.panel):
            for start in code.loop(0, columns, _ROWS):
                own = [(start + n).at_most(columns - 1) for n in range(_ROWS)]
                sums = {(n, v): Variable(bias[first + v]) for n in range(_ROWS) for v in vectors}
                for down in code.loop(0, kernel):
                    lefts = [line.at(down * pitch + column * (stride * channels)) for column in own]
                    right = weights.at((first * kernel + down * layer.panel) * (kernel * channels))
                    _add_products(sums, lefts, right, kernel * channels, layer.panel)
                for (n, v), total in sums.items():
                    y[(row * columns + own[n]) * outputs + first + v] = total.value.at_least(0)
    return code.compile()


@cache
def _winograd(layer: Layer) -> Kernel:
    code, (channels, outputs, _, stride), span = Code(torch.float32, _lanes(layer.out_channels)), layer, layer.span
    tiles, height, width = (code.integer() for _ in range(3))
    x, y, weights, bias, work = (code.array() for _ in range(5))
    inputs = work.at(code.part * _work_size(layer))
    results = inputs.at(span**2 * _BLOCK * layer.depth)
    zeros = results.at(span**2 * _BLOCK * outputs)
    unread, rows, columns, lanes = zeros.at(layer.depth), height // stride, width // stride, _lanes(channels)
    down, across = (rows + (_TILE - 1)) // _TILE, (columns + (_TILE - 1)) // _TILE
    for channel in code.loop(0, channels, lanes):
        zeros[channel] = code.constant(0, code.vector(lanes))

    def places(first: Value, count: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
        """A loop over a block's tiles. This part's last tile fills up its last rows."""
        for number in code.loop(0, count):
            tile = (first + number).at_most(stop - 1)
            yield number, tile // across // down, tile // across % down * _TILE, tile % across * _TILE

    start, stop = code.share(tiles)
    for first in code.loop(start, stop, _BLOCK):
        count = ((stop - first + (_ROWS - 1)) // _ROWS * _ROWS).at_most(_BLOCK)
        for number, sample, top, left in places(first, count):
            for phase in code.loop(0, stride**2):
                corner = top * stride + phase // stride - 1, left * stride + phase % stride - 1
                pixels = _pixels(x, sample, (height, width, channels), corner, range(0, span * stride, stride), zeros)
                for channel in code.loop(0, channels, lanes):
                    target = inputs.at(number * layer.depth + phase * channels + channel)
                    for k, value in _transformed(layer.algorithm.inputs, lambda k: pixels[k].read(channel, lanes)):  # noqa: B023
                        target[k * _BLOCK * layer.depth] = value
        _multiply(code, layer, count, inputs, weights, results)
        for number, sample, top, left in places(first, count):
            pixels = _pixels(y, sample, (rows, columns, outputs), (top, left), range(_TILE), unread)
            for channel in code.loop(0, outputs, code.lanes):
                source = results.at(number * outputs + channel, step=_BLOCK * outputs)
                for k, value in _transformed(layer.algorithm.outputs.T, source.__getitem__):
                    pixels[k][channel] = (value + bias[channel]).at_least(0)
    return code.compile()


def _pixels(
    maps: Array, sample: Value, shape: tuple[Value, Value, int], corner: tuple[Value, Value], steps: range, other: Array
) -> list[Array]:
    """The pixels of a square, row by row. `other` stands in for those beyond the map."""
    (height, width, channels), code = shape, sample.code
    rows, columns = ([start + step for step in steps] for start in corner)
    has_row, has_column = (
        [code.emit("i1", f"icmp ult {place}, {side.name}") for place in each]  # a negative one counts as large
        for each, side in ((rows, height), (columns, width))
    )
    lines, offsets = (
        [maps.at((sample * height + row) * width * channels) for row in rows],
        [c * channels for c in columns],
    )
    return [
        Array(line.at(offset).pointer.where(is_row, other.pointer).where(is_column, other.pointer))
        for (line, is_row), (offset, is_column) in product(
            zip(lines, has_row, strict=True), zip(offsets, has_column, strict=True)
        )
    ]


def _transformed(matrix: Matrix, read: Callable[[int], Value]) -> Iterator[tuple[int, Value]]:
    """matrix @ square @ matrix.T, with the places of both squares counted row by row."""

    def applied(values: list[Value]) -> list[Value]:
        terms = [
            [float(factor) * x for factor, x in zip(row, values, strict=True) if abs(factor) > 1e-9] for row in matrix
        ]
        return [sum(each[1:], each[0]) for each in terms]

    after, before = matrix.shape
    columns = [applied([read(row * before + column) for row in range(before)]) for column in range(before)]
    for row, values in enumerate(zip(*columns, strict=True)):
        yield from enumerate(applied(list(values)), row * after)


def _multiply(code: Code, layer: Layer, count: Value, inputs: Array, weights: Array, results: Array) -> None:
    """For each product, the block's inputs (tiles, depth) times the weights (depth, output channels)."""
    depth, outputs, vectors = layer.depth, layer.out_channels, range(0, layer.panel, code.lanes)
    for k in code.loop(0, layer.span**2):
        for first in code.loop(0, outputs, layer.panel):
            panel = weights.at((k * outputs + first) * depth)
            for row in code.loop(k * _BLOCK, k * _BLOCK + count, _ROWS):
                sums = {key: Variable(code.constant(0)) for key in product(range(_ROWS), vectors)}
                for step in code.loop(0, depth, 2):
                    left = inputs.at(row * depth + step)
                    lefts = [left.at(n * depth) for n in range(_ROWS)]
                    _add_products(sums, lefts, panel.at(step * layer.panel), 2, layer.panel)
                target = results.at(row * outputs + first)
                for (n, v), total in sums.items():
                    target[n * outputs + v] = total.value


def _add_products(
    sums: dict[tuple[int, int], Variable], lefts: list[Array], right: Array, depth: int, panel: int
) -> None:
    """sums[n, v] += Σ lefts[n][d] · right[d, v:], for a `right` of (depth, panel)."""
    for d in range(depth):
        factors = {v: right[d * panel + v] for v in range(0, panel, right.pointer.code.lanes)}
        for n, left in enumerate(lefts):
            value = left.repeated(d)
            for v, factor in factors.items():
                sums[n, v].value += value * factor
