"""A stack of small convolutions that fits itself to a signal, an image or a volume."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.nn.convolution import Convolution
from capsnet.nn.fusion import ACTIVATIONS, BATCH_NORMS, FusedSequential
from capsnet.ops.convolution import convolution
from capsnet.ops.normalisation import max_pool
from capsnet.settings import Count

Sizes = tuple[Count, ...]
Activation = Literal["relu", "silu"]

# By rank: the kernel's side, and the longest side that is not halved again.
_KERNEL_SIDE = {1: 7, 2: 3, 3: 3}
_LONGEST_SIDE = {1: 16, 2: 8, 3: 8}
_SHORTEST_SIDE = 4


class Window(NamedTuple):
    """A kernel and its stride. It is padded, so that only the stride shrinks the map."""

    kernel: Sizes
    stride: Sizes

    @property
    def padding(self) -> tuple[int, ...]:
        return tuple(side // 2 for side in self.kernel)

    def applied_to(self, size: Sequence[int]) -> list[int]:
        if not len(size) == len(self.kernel) == len(self.stride) or not all(side % 2 for side in self.kernel):
            raise CapsnetError(f"Inputs with {len(size)} axes need as many strides and odd kernel sides, not {self}.")
        return [-(-side // step) for side, step in zip(size, self.stride, strict=True)]


class Stage(NamedTuple):
    """A convolution, followed by batch normalisation and an activation."""

    channels: Count
    window: Window


def fit_stages(size: Sequence[int], width: int, first_positions: int) -> tuple[tuple[Stage, ...], Window]:
    """The stages for an input of this size, and the window of the capsules that read them.

    The first stage strides if the input has more than `first_positions`. The map is then halved, with twice the
    channels, worked on once at that size, and halved until it is small.
    """
    first = _halving(size, _SHORTEST_SIDE) if math.prod(size) > first_positions else _halving(size, max(size))
    if len(size) < 3:  # a strided image would lose fine strokes between 3×3 kernels
        first = Window(tuple(side + 2 * (step - 1) for side, step in zip(*first, strict=True)), first.stride)
    stages = [Stage(width, first)]
    size = first.applied_to(size)
    while len(stages) < 3 or max(size) > _LONGEST_SIDE[len(size)]:
        window = _halving(size, max(size) if len(stages) == 2 else _LONGEST_SIDE[len(size)])
        stages.append(Stage(width * (2 if len(stages) < 3 else 4), window))
        size = window.applied_to(size)
    return tuple(stages), _halving(size, _SHORTEST_SIDE)


class PooledConvolution(Convolution):
    """A convolution at every position, and then a max pool in place of its stride."""

    def forward(self, x: Tensor) -> Tensor:
        dense = convolution(x, self.weight, self.bias, padding=self.padding, backend=self.backend)
        return max_pool(dense, tuple(map(min, self.stride, dense.shape[2:])))


def build_stages(
    stages: Sequence[Stage], input_shape: Sequence[int], activation: Activation = "relu", pools: bool = False
) -> tuple[torch.nn.Sequential, list[int]]:
    """The stages as a module, and the shape of its output, channels first. If it `pools`, a stride is a max pool."""
    channels, *size = input_shape
    layers: list[torch.nn.Module] = []
    for width, window in stages:
        (kernel, stride), strided = window, window.applied_to(size)
        kind = PooledConvolution if pools and max(stride) > 1 else Convolution
        size = [max(1, side // step) for side, step in zip(size, stride, strict=True)] if pools else strided
        normalised = math.prod(size) > 1  # one position of one sample has no deviation
        layers += [
            kind(len(size), channels, width, kernel, stride=stride, padding=window.padding, bias=not normalised),
            BATCH_NORMS[len(size)](width) if normalised else torch.nn.Identity(),
            ACTIVATIONS[activation](inplace=True),
        ]
        channels = width
    return FusedSequential(*layers), [channels, *size]


def cell_means(features: Tensor, grid: Sequence[int]) -> Tensor:
    """Adaptive average pooling, (B, C, *size) -> (B, C, *grid), in a form that ONNX takes at any size."""
    for axis, cells in enumerate(grid, 2):
        side = features.shape[axis]
        edges = [(cell * side // cells, -(-(cell + 1) * side // cells)) for cell in range(cells)]
        features = torch.stack([features.narrow(axis, start, stop - start).mean(axis) for start, stop in edges], axis)
    return features


def _halving(size: Sequence[int], longer_than: int) -> Window:
    kernel = tuple(min(_KERNEL_SIDE[len(size)], 2 * side - 1) for side in size)
    return Window(kernel, tuple(2 if side > longer_than else 1 for side in size))
