"""Convolutions that describe every cell of an image, with rotated filters or with plain ones."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Sequential, functional

from capsnet.nn.convolution import normalised
from capsnet.nn.geometric.detector import TURNS, QuarterTurnConvolution
from capsnet.ops.convolution.frozen import FrozenConvolution
from capsnet.ops.internals import own_tensors
from capsnet.ops.normalisation import batch_norm_activation

STRIDE = 4  # pixels from cell to cell
COARSEST = 8  # an image's sides must be multiples of this


def channels_last(x: Tensor) -> Tensor:
    """`contiguous` would leave a grey image as it is, and every layer after it would then rearrange its maps."""
    if torch.compiler.is_exporting():  # another runtime has layouts of its own
        return x
    return x.permute(0, 2, 3, 1).flatten().view(x.shape[0], *x.shape[2:], x.shape[1]).permute(0, 3, 1, 2)


class SharedNorm(torch.nn.BatchNorm2d):
    """Batch normalisation and a ReLU, with weights and running statistics that a filter's four rotations share.

    Within a batch each rotation keeps its own statistics. They differ little when images come at any angle, and
    the kernel is several times as fast with four times the channels.
    """

    running_mean: Tensor
    running_var: Tensor

    def forward(self, input: Tensor) -> Tensor:
        mean, variance, weight, bias = (
            torch.cat([values] * TURNS) for values in (self.running_mean, self.running_var, self.weight, self.bias)
        )
        if not self.training:
            return functional.batch_norm(input, mean, variance, weight, bias, eps=self.eps).relu_()
        active = batch_norm_activation(input, weight, bias, mean, variance, 0.1, self.eps, "relu")
        torch.mean(mean.view(TURNS, -1), 0, out=self.running_mean)
        torch.mean(variance.view(TURNS, -1), 0, out=self.running_var)
        return active


class Stage(torch.nn.Module):
    """A convolution, batch normalisation and a ReLU. An even kernel halves the map.

    In evaluation without gradients, the normalisation is folded into the weights, which are kept until they change.
    """

    def __init__(
        self, in_channels: int, channels: int, kernel: int, *, turned: bool = False, first: bool = False
    ) -> None:
        super().__init__()
        self.turns = TURNS if turned else 1
        in_filters, filters = in_channels if first else in_channels // self.turns, channels // self.turns
        self.convolution = (
            QuarterTurnConvolution(in_filters, filters, kernel, first=first)
            if turned
            else torch.nn.Conv2d(in_channels, channels, kernel, 2 - kernel % 2, (kernel - 1) // 2, bias=False)
        )
        self.norm = SharedNorm(filters) if turned else torch.nn.BatchNorm2d(channels)
        self._folded: tuple[object, FrozenConvolution] | None = None

    def forward(self, x: Tensor) -> Tensor:
        layer, norm = self.convolution, self.norm
        weight = layer.weight
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling() or weight.is_inference():
            self._folded = None
            return norm(layer(x)) if isinstance(norm, SharedNorm) else normalised(layer(x), norm, "relu")
        sources: list[Any] = [weight, *own_tensors(norm)[:4]]
        state = [(values.data_ptr(), values._version) for values in sources]
        if self._folded is None or self._folded[0] != state:
            gain, bias, mean, variance = (values.repeat(self.turns) for values in sources[1:])
            gain = gain * (variance + norm.eps).rsqrt()
            weight = layer.turned_weight() if isinstance(layer, QuarterTurnConvolution) else layer.weight
            self._folded = (
                state,
                FrozenConvolution(weight * gain[:, None, None, None], bias - gain * mean, layer.stride[0]),
            )
        return self._folded[1](x)


class Trunk(torch.nn.Module):
    """Images (B, C, H, W) to maps (B, `out_channels`, H/4, W/4), in which a cell sees about 70 pixels.

    Args:
        width: the first layer's channels. With `turned`, every four channels are one filter's rotations.
    """

    def __init__(self, in_channels: int, width: int, *, turned: bool) -> None:
        super().__init__()
        fine, coarse = 2 * width, 4 * width
        self.out_channels = 3 * width
        self.fine = Sequential(
            Stage(in_channels, width, 4, turned=turned, first=True),
            Stage(width, fine, 4, turned=turned),
            Stage(fine, fine, 3, turned=turned),
        )
        self.down = Stage(fine, coarse, 4, turned=turned)
        self.coarse = Sequential(Stage(coarse, coarse, 3, turned=turned), Stage(coarse, coarse, 3, turned=turned))
        self.up = Stage(coarse, fine, 1, turned=turned)
        self.merge = Stage(fine, self.out_channels, 3, turned=turned)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(channels_last(x))
        coarse = self.down(fine)
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return self.merge(fine + functional.interpolate(self.up(coarse + self.coarse(coarse)), scale_factor=2.0))
        context = self.up(self.coarse(coarse).add_(coarse))  # in place, since fresh memory is slow to touch
        fine.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).add_(context[:, :, :, None, :, None])
        return self.merge(fine)
