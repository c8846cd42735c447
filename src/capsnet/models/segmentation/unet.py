"""The U-Net baseline (Ronneberger et al. 2015), and the default model, whose deeper levels are capsules."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Annotated

import msgspec
import torch
from torch import Tensor
from torch.nn import Module, ModuleList, ReLU, Sequential, functional

from capsnet import ops
from capsnet.errors import CapsnetError
from capsnet.models.segmentation.base import RoutingOptions, Segmenter, SegmenterOptions, Stride
from capsnet.nn import CapsuleTypeConv
from capsnet.nn.convolution import BATCH_NORMS, Convolution, FusedSequential

_WIDTHS = (1, 2, 4, 6, 8, 8, 8)  # at each level, in multiples of the first
_CAPSULE_DIM, _FIRST_CAPSULE_LEVEL = 16, 2


@dataclass(frozen=True, kw_only=True)
class UNetOptions(SegmenterOptions):
    width: Annotated[int, msgspec.Meta(ge=8, le=256, multiple_of=8)] = 16
    strides: Annotated[tuple[tuple[Stride, ...], ...], msgspec.Meta(max_length=6)] = ()  # from each level to the next


@dataclass(frozen=True, kw_only=True)
class CapsUNetOptions(UNetOptions, RoutingOptions):
    iterations: Annotated[int, msgspec.Meta(ge=1, le=10)] = 2


class UNet(Segmenter):
    """A plain U-Net, to compare `caps-unet` with.

    The finest level costs most, so it has one convolution each way, and skips are added where others join them.
    """

    Options = UNetOptions
    recipe = Segmenter.recipe._replace(precision="mixed")
    options: UNetOptions

    def __init__(
        self, input_shape: tuple[int, ...], num_classes: int, options: UNetOptions, backend: str = "auto"
    ) -> None:
        super().__init__(input_shape, num_classes, options, backend)
        self.strides = options.strides or ((2,) * self.rank,) * 3
        if {len(stride) for stride in self.strides} != {self.rank}:
            raise CapsnetError(f"The option strides is {options.strides}, but each needs {self.rank} numbers.")
        self.multiple = tuple(map(math.prod, zip(*self.strides, strict=True)))
        widths = [options.width * times for times in _WIDTHS[: len(self.strides) + 1]]
        pairs = list(pairwise(widths))
        self.first = self._stage(self.channels, widths[0])
        self.down = ModuleList(self._level(level, *pair) for level, pair in enumerate(pairs, 1))
        self.narrow = ModuleList(self._stage(coarse, fine, kernel=1) for fine, coarse in pairs)
        self.merge = ModuleList(self._stage(fine, fine) for fine, _ in pairs)
        self.head = torch.nn.Linear(widths[0], num_classes)

    def logits(self, x: Tensor) -> Tensor:
        skips = [self.first(x)]
        for down in self.down:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for level in reversed(range(len(skips))):
            enlarged = functional.interpolate(self.narrow[level](x), scale_factor=self.strides[level])
            x = self.merge[level](enlarged + skips.pop())
        return self.head(x.movedim(1, -1)).movedim(-1, 1)  # a convolution's gradient would lose the memory layout

    def _level(self, level: int, fine: int, coarse: int) -> Module:
        return Sequential(self._stage(fine, coarse, stride=self.strides[level - 1]), self._stage(coarse, coarse))

    def _stage(self, before: int, after: int, kernel: int = 3, stride: int | tuple[int, ...] = 1) -> Module:
        convolution = Convolution(self.rank, before, after, kernel, stride=stride, padding=kernel // 2, bias=False)
        return FusedSequential(convolution, BATCH_NORMS[self.rank](after), ReLU(inplace=True))


class CapsUNet(UNet):
    """A U-Net whose deeper levels route capsules. It fits its depth, patch and spacing to the data."""

    Options = CapsUNetOptions
    options: CapsUNetOptions

    def _level(self, level: int, fine: int, coarse: int) -> Module:
        if level < _FIRST_CAPSULE_LEVEL:
            return super()._level(level, fine, coarse)
        before, after = fine // _CAPSULE_DIM, coarse // _CAPSULE_DIM
        backend = "reference" if self.backend == "reference" else "auto"
        layer = partial(CapsuleTypeConv, rank=self.rank, padding=1, iterations=self.options.routed, backend=backend)
        layers = [
            layer(types, _CAPSULE_DIM, after, _CAPSULE_DIM, 3, stride=stride, shared=False)
            for types, stride in ((before, self.strides[level - 1]), (after, 1))
        ]
        return Sequential(CapsuleLevel(*layers), BATCH_NORMS[self.rank](coarse))


class CapsuleLevel(Sequential):
    """Capsule layers between maps (B, types · D, *size)."""

    def forward(self, input: Tensor) -> Tensor:
        children = ops.squash(input.movedim(1, -1).unflatten(-1, (-1, _CAPSULE_DIM)))
        return super().forward(children).flatten(-2).movedim(-1, 1)
