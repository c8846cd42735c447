"""The Winograd path: small kernels on images of few channels, each pass in one kernel.

It takes a few tiles at a time through the whole algorithm, so that their spectra never leave the cache. That needs a
quarter of the multiplications for a 3×3 kernel, and two fifths for a 4×4 one with a stride of 2, which only
`FrozenConvolution` uses.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsnet.ops.convolution.matmul import LINE_NUMBERS
from capsnet.ops.convolution.reference import Gradients, Shape, Sizes, output_strides, with_strides
from capsnet.ops.convolution.tiling import Algorithm, Matrix, algorithm
from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Array, Code, Kernel, Value, Variable
from capsnet.ops.jit.runtime import GAP, parts_for, recycled, scratch

FEWEST_LANES = 8
ROWS = 6  # tiles or pixels that share each weight that is loaded

_GRAIN = 2**20  # multiply-adds of the direct sum that are worth waking a thread for
_TILE = 4  # outputs along each side
_BLOCK = 12  # tiles that are taken through together
_MOST_VECTORS = LANES // 4  # of sums for each row, which with the operands fill the registers
_USUAL_WORK = 2**19  # numbers. Asking for one size saves making a view for each layer


class Layer(NamedTuple):
    """What the kernels are compiled for."""

    in_channels: int
    out_channels: int
    kernel: int
    stride: int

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
        lanes = lanes_for(self.out_channels)
        return lanes * max(n for n in range(1, _MOST_VECTORS + 1) if self.out_channels % (n * lanes) == 0)


def can_serve(weight: Sizes, stride: Sizes) -> bool:
    """Whether all three passes can, for a weight of this shape."""
    return weight[2:] == (3, 3) and stride == (1, 1) and min(map(lanes_for, weight[:2])) >= FEWEST_LANES


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, relu_input: bool, *_: object) -> Tensor:
    layer, x = Layer(shape.in_channels, shape.out_channels, 3, 1), x.relu() if relu_input else x
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return convolve(layer, x, spectrum_of(layer, weight), bias, shape.padding, shape.out_size)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, shape: Shape, relu_input: bool, wanted: list[bool], *_: object
) -> Gradients:
    """The input's gradient is a convolution too, with the kernel turned by 180°."""
    x_grad, grad = None, with_strides(grad, output_strides(shape))  # both passes read it with the channels last
    if wanted[0]:
        layer, padding = Layer(shape.out_channels, shape.in_channels, 3, 1), tuple(2 - pad for pad in shape.padding)
        spectrum = spectrum_of(layer, weight.transpose(0, 1).flip(2, 3))
        x_grad = convolve(layer, grad, spectrum, x.new_zeros(shape.in_channels), padding, shape.size)
        x_grad = torch.ops.aten.threshold_backward(x_grad, x, 0) if relu_input else x_grad
    return x_grad, _weight_gradient(grad, x.relu() if relu_input else x, shape) if wanted[1] else None


def convolve(
    layer: Layer, x: Tensor, spectrum: Tensor, bias: Tensor, padding: Sizes, size: Sizes, *, relu: bool = False
) -> Tensor:
    """The outputs of this `size`, for `padding` above and to the left."""
    y = recycled((len(x), *size, layer.out_channels), x.dtype)
    _run(_convolution(layer, x.dtype, relu), layer, x, y, padding, parts_of(layer, y), spectrum, bias)
    return y.permute(0, 3, 1, 2).detach()  # an operator's result may be changed in place only if it is no view


def spectrum_of(layer: Layer, weight: Tensor) -> Tensor:
    by_phase = weight.double().unflatten(3, (-1, layer.stride)).unflatten(2, (-1, layer.stride))
    by_tap = by_phase.permute(2, 4, 3, 5, 1, 0).reshape(-1, layer.depth * layer.out_channels)
    return in_panels(layer, (_taps(layer) @ by_tap).to(weight.dtype).unflatten(1, (layer.depth, -1)))


def in_panels(layer: Layer, weights: Tensor) -> Tensor:
    """(products, depth, output channels) as a kernel reads it: (products, panels, depth, a panel's channels)."""
    return weights.unflatten(2, (-1, layer.panel)).transpose(1, 2).contiguous()


def lanes_for(channels: int) -> int:
    return math.gcd(channels, LANES)


def tile_count(batch: int, size: Sizes) -> int:
    return batch * math.prod(-(-side // _TILE) for side in size)


def _weight_gradient(grad: Tensor, x: Tensor, shape: Shape) -> Tensor:
    layer, grad = Layer(shape.in_channels, shape.out_channels, 3, 1), grad.permute(0, 2, 3, 1)
    parts = parts_of(layer, grad)
    sums = scratch("winograd sums", (parts, layer.span**2, layer.in_channels * layer.out_channels), x.dtype)
    _run(_correlation(layer, x.dtype), layer, x, grad, shape.padding, parts, sums)
    by_tap = (_taps(layer).T @ sums.sum(0).double()).to(x.dtype)  # autocast leaves float64 alone
    return by_tap.view(3, 3, layer.in_channels, -1).permute(3, 2, 0, 1)


def _taps(layer: Layer) -> Tensor:
    """(products, taps), over both axes."""
    return torch.from_numpy(np.kron(layer.algorithm.taps, layer.algorithm.taps))


def parts_of(layer: Layer, y: Tensor) -> int:
    return parts_for(y.numel() * layer.in_channels * layer.kernel**2, _GRAIN)


def _run(kernel: Kernel, layer: Layer, x: Tensor, y: Tensor, padding: Sizes, parts: int, *others: Tensor) -> None:
    """x is (B, C, H, W), and y is (B, rows, columns, O) and contiguous."""
    work = scratch("winograd", (max(parts * _work_size(layer), _USUAL_WORK),), x.dtype)
    sizes = tile_count(len(y), y.shape[1:3]), *x.shape[2:], *y.shape[1:3], *padding
    kernel(parts, *sizes, x.permute(0, 2, 3, 1).contiguous(), y, work, *others)


def _work_size(layer: Layer) -> int:
    """For one part: the spectra of a block's inputs and outputs, and a pixel for those beyond each map."""
    return (layer.span**2 * _BLOCK + 1) * (layer.depth + layer.out_channels) + GAP


class _Tiles:
    """The loops of a kernel that `_run` calls. Spectra are (products, a block's tiles, channels)."""

    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        self.layer, self.code = layer, Code(dtype, lanes_for(layer.out_channels))
        code, places = self.code, layer.span**2 * _BLOCK
        tiles, self.height, self.width, self.rows, self.columns, *self.padding = (code.integer() for _ in range(7))
        self.x, self.y, self.inputs = code.array(), code.array(), code.array().at(code.part * _work_size(layer))
        self.outputs = self.inputs.at(places * layer.depth)
        self.beyond_x = self.outputs.at(places * layer.out_channels)
        self.beyond_y = self.beyond_x.at(layer.depth)
        for k in code.loop(0, layer.depth + layer.out_channels, FEWEST_LANES):
            self.beyond_x[k] = code.constant(0, code.vector(FEWEST_LANES))
        self.start, self.stop = code.share(tiles)
        self.down, self.across = ((side + (_TILE - 1)) // _TILE for side in (self.rows, self.columns))

    def to_spectra(self, first: Value, count: Value) -> None:
        """Of the inputs."""
        code, layer, (channels, _, _, stride) = self.code, self.layer, self.layer
        lanes, steps = lanes_for(channels), range(0, layer.span * stride, stride)
        for number, sample, top, left in self._places(first, count):
            for phase in code.loop(0, stride**2):
                row, column = top * stride + phase // stride, left * stride + phase % stride
                corner = row - self.padding[0], column - self.padding[1]
                pixels = _pixels(self.x, sample, (self.height, self.width, channels), corner, steps, self.beyond_x)
                for channel in code.loop(0, channels, lanes):
                    target = self.inputs.at(number * layer.depth + phase * channels + channel)
                    for k, value in _transformed(layer.algorithm.inputs, lambda k: pixels[k].read(channel, lanes)):  # noqa: B023
                        target[k * _BLOCK * layer.depth] = value

    def each_output(self, first: Value, count: Value) -> Iterator[tuple[Value, list[Array], Array]]:
        """For each tile and vector of output channels: the first channel, the tile's pixels and its spectrum."""
        channels = self.layer.out_channels
        for number, sample, *corner in self._places(first, count):
            pixels = _pixels(self.y, sample, (self.rows, self.columns, channels), corner, range(_TILE), self.beyond_y)
            for channel in self.code.loop(0, channels, self.code.lanes):
                yield channel, pixels, self.outputs.at(number * channels + channel, step=_BLOCK * channels)

    def each_product(self, first: Value) -> Iterator[Value]:
        """A loop over the products. Their sums need no memory, so it fetches both maps a row of tiles ahead."""
        code, layer, count = self.code, self.layer, self.layer.span**2
        maps = (
            (self.x, self.height * self.width * layer.in_channels),
            (self.y, self.rows * self.columns * layer.out_channels),
        )
        lead = (first + self.across + _BLOCK) * count
        for k in code.loop(0, count):
            for values, size in maps:
                start, stop = ((lead + n * _BLOCK) * size // (self.down * self.across * count) for n in (k, k + 1))
                for place in code.loop(start, stop, LINE_NUMBERS):
                    values.prefetch(place)
            yield k

    def _places(self, first: Value, count: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
        """A loop over a block's tiles. This part's last tile fills up its last rows."""
        down, across = self.down, self.across
        for number in self.code.loop(0, count):
            tile = (first + number).at_most(self.stop - 1)
            yield number, tile // across // down, tile // across % down * _TILE, tile % across * _TILE


@cache
def _convolution(layer: Layer, dtype: torch.dtype, relu: bool) -> Kernel:
    tiles = _Tiles(layer, dtype)
    code, weights, bias = tiles.code, tiles.code.array(), tiles.code.array()
    for first in code.loop(tiles.start, tiles.stop, _BLOCK):
        count = ((tiles.stop - first + (ROWS - 1)) // ROWS * ROWS).at_most(_BLOCK)
        tiles.to_spectra(first, count)
        for k in tiles.each_product(first):
            _multiply(layer, k, count, tiles.inputs, weights, tiles.outputs)
        for channel, pixels, spectrum in tiles.each_output(first, count):
            for place, value in _transformed(layer.algorithm.outputs.T, spectrum.__getitem__):
                pixels[place][channel] = (value + bias[channel]).at_least(0) if relu else value + bias[channel]
    return code.compile()


@cache
def _correlation(layer: Layer, dtype: torch.dtype) -> Kernel:
    """Each part's sum, over its tiles, of the inputs' spectra times those of the gradient y: (products, C, O)."""
    tiles, (channels, outputs, *_) = _Tiles(layer, dtype), layer
    code, size = tiles.code, layer.span**2 * channels * outputs
    results, vectors = code.array().at(code.part * size), range(0, layer.panel, code.lanes)
    rows = 8 if 8 * len(vectors) <= ROWS * _MOST_VECTORS else 4
    for k in code.loop(0, size, code.lanes):
        results[k] = code.constant(0)
    for first in code.loop(tiles.start, tiles.stop, _BLOCK):
        count = (tiles.stop - first).at_most(_BLOCK)
        tiles.to_spectra(first, count)
        for channel, pixels, spectrum in tiles.each_output(first, count):
            for place, value in _transformed(layer.algorithm.outputs, lambda k: pixels[k][channel]):  # noqa: B023
                spectrum[place] = value
        for k in tiles.each_product(first):
            for row in code.loop(0, channels, rows):
                for column in code.loop(0, outputs, layer.panel):
                    sums = {key: Variable(code.constant(0)) for key in product(range(rows), vectors)}
                    for tile in code.loop(k * _BLOCK, k * _BLOCK + count):
                        left, right = tiles.inputs.at(tile * channels + row), tiles.outputs.at(tile * outputs + column)
                        add_products(sums, [left.at(n) for n in range(rows)], right, 1, layer.panel)
                    target = results.at((k * channels + row) * outputs + column)
                    for (n, v), total in sums.items():
                        target[n * outputs + v] += total.value
    return code.compile()


def _pixels(
    maps: Array, sample: Value, shape: tuple[Value, Value, int], corner: Sequence[Value], steps: range, other: Array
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


def _multiply(layer: Layer, k: Value, count: Value, inputs: Array, weights: Array, results: Array) -> None:
    """For the product k, the block's inputs (tiles, depth) times the weights (depth, output channels)."""
    code, depth, outputs = k.code, layer.depth, layer.out_channels
    for first in code.loop(0, outputs, layer.panel):
        panel, vectors = weights.at((k * outputs + first) * depth), range(0, layer.panel, code.lanes)
        for row in code.loop(k * _BLOCK, k * _BLOCK + count, ROWS):
            sums = {key: Variable(code.constant(0)) for key in product(range(ROWS), vectors)}
            for step in code.loop(0, depth, 2):
                left = inputs.at(row * depth + step)
                lefts = [left.at(n * depth) for n in range(ROWS)]
                add_products(sums, lefts, panel.at(step * layer.panel), 2, layer.panel)
            target = results.at(row * outputs + first)
            for (n, v), total in sums.items():
                target[n * outputs + v] = total.value


def add_products(
    sums: dict[tuple[int, int], Variable], lefts: list[Array], right: Array, depth: int, panel: int
) -> None:
    """sums[n, v] += Σ lefts[n][d] · right[d, v:], for a `right` of (depth, panel)."""
    for d in range(depth):
        factors = {v: right[d * panel + v] for v in range(0, panel, right.pointer.code.lanes)}
        for n, left in enumerate(lefts):
            value = left.repeated(d)
            for v, factor in factors.items():
                sums[n, v].value += value * factor
