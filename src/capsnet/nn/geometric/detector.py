"""The first geometric layer: one detector, run at every position in every frame.

Its convolutions run each filter in four quarter rotations (the group p4 of Cohen and Welling 2016).
Channels are ordered by rotation, then filter. Rotating the input by 90° rotates the maps and moves each to the next.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.types import Device

from capsnet.errors import CapsnetError
from capsnet.nn.geometric.poses import Placed, centres, compose, make_poses, view_from
from capsnet.ops.checks import check_counts, describe
from capsnet.ops.convolution import convolution

TURNS = 4


class PartDetector(torch.nn.Module):
    """Images (B, C, H, W), in which empty canvas is 0, to one child for each position in each rotated frame.

    The filters make the four quarter rotations, exactly. The frames between them come from rotating the image.
    Children are ordered by view, row, column and rotation, and the activations of each add up to 1 over the views.

    Args:
        in_channels: The channels of the input.
        stages: (filters, kernel) of each convolution. An even kernel halves the map. The last filters are the content.
        frames: The number of directions, a multiple of 4. It may be changed after training.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    def __init__(
        self,
        in_channels: int,
        stages: Sequence[tuple[int, int]],
        *,
        frames: int = 8,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(in_channels=in_channels, frames=frames, **{"The number of stages": len(stages)})
        if frames % TURNS:
            raise CapsnetError(f"frames must be a multiple of 4, and is {frames}. Try 8 or 16.")
        self.in_channels, self.frames = in_channels, frames
        self.stride = self.field = 1
        self.layers = torch.nn.Sequential()
        for filters, kernel in stages:
            check_counts(filters=filters, kernel=kernel)
            convolution = QuarterTurnConvolution(in_channels, filters, kernel, first=not self.layers)
            self.layers.extend([convolution, QuarterTurnActivation(filters)])
            self.field += (kernel - 1) * self.stride
            self.stride *= convolution.stride[0]
            in_channels = filters
        self.out_dim = in_channels
        self.to(device, dtype)

    def forward(self, x: Tensor, window: tuple[int, int] | None = None) -> Placed:
        """`window` is the size of each rotated view, in whole strides. By default it takes in all of the image."""
        if not isinstance(x, Tensor) or x.ndim != 4 or x.shape[1] != self.in_channels:
            raise CapsnetError(f"The detector needs images B×{self.in_channels}×H×W, and got {describe(x)}.")
        batch, views = x.shape[0], self.frames // TURNS
        zero = x.new_zeros(())
        frames = make_poses(zero, zero, x.new_tensor(self._view_angles()), zero)
        window = window or self.window_for(x.shape[2], x.shape[3])
        copies = x.unsqueeze(1).expand(-1, views, -1, -1, -1).flatten(0, 1)
        poses, content = self._children(view_from(copies, frames.repeat(batch, 1), window))
        poses = compose(frames.unsqueeze(1), poses).flatten(0, 1)
        content = content.reshape(batch, len(poses), self.out_dim)
        return Placed(poses.expand(batch, -1, -1), content, x.new_full(content.shape[:2], 1 / views))

    def detect(self, view: Tensor) -> Placed:
        """The children of one view, in its own coordinates: its four quarter rotations only."""
        poses, content = self._children(view)
        return Placed(poses.expand(len(view), -1, -1), content, view.new_ones(content.shape[:2]))

    def _children(self, view: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.layers(view.contiguous(memory_format=torch.channels_last))
        batch, _, height, width = maps.shape
        x, y = centres((height, width), self.stride, view)
        radians = torch.arange(TURNS, device=view.device, dtype=view.dtype) * (2 * math.pi / TURNS)
        poses = make_poses(x.unsqueeze(-1), y.unsqueeze(-1), radians, view.new_zeros(())).flatten(0, 2)
        return poses, maps.permute(0, 2, 3, 1).reshape(batch, len(poses), self.out_dim)

    def window_for(self, height: float, width: float, margin: float = 0) -> tuple[int, int]:
        """The smallest window that holds a rectangle in every view, with `margin` added to each side's length."""
        directions = [(math.cos(angle), abs(math.sin(angle))) for angle in self._view_angles()]
        tall, wide = (
            math.ceil((max(along * cos + across * sin for cos, sin in directions) + margin) / self.stride) * self.stride
            for along, across in ((height, width), (width, height))
        )
        return tall, wide

    def _view_angles(self) -> list[float]:
        views = self.frames // TURNS
        return [(view - (views - 1) / 2) * 2 * math.pi / self.frames for view in range(views)]

    def extra_repr(self) -> str:
        return f"frames={self.frames}, field={self.field}, stride={self.stride}"


class QuarterTurnConvolution(torch.nn.Conv2d):
    """A convolution whose filters each run at four quarter rotations.

    An even kernel halves the map and an odd one keeps it, so that the grid stays centred and rotates into itself.

    Args:
        in_filters: The filters of the layer before, or the image's channels.
        filters: The number of filters. The output has four channels for each.
        kernel: The side of a filter.
        first: Whether the input is an image, whose channels do not rotate.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    places: Tensor  # for each tap of each rotated filter, channels last, its place among the weights

    def __init__(
        self,
        in_filters: int,
        filters: int,
        kernel: int,
        *,
        first: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        in_channels = in_filters if first else TURNS * in_filters
        super().__init__(in_channels, filters, kernel, stride=2 - kernel % 2, padding=(kernel - 1) // 2, bias=False)
        places = torch.empty(TURNS * filters, kernel, kernel, in_channels, dtype=torch.long)
        if not places.is_meta:  # where these operations would import the compiler
            numbers = torch.arange(self.weight.numel()).view_as(self.weight)
            rotated = [numbers.roll(0 if first else n * in_filters, 1).rot90(n, (2, 3)) for n in range(TURNS)]
            places.copy_(torch.cat(rotated).permute(0, 2, 3, 1))
        self.register_buffer("places", places, persistent=False)
        self.to(device, dtype)

    def turned_weight(self) -> Tensor:
        return self.weight.flatten().index_select(0, self.places.flatten()).view_as(self.places).permute(0, 3, 1, 2)

    def forward(self, input: Tensor) -> Tensor:
        return convolution(input, self.turned_weight(), stride=self.stride, padding=self.padding)  # type: ignore[arg-type]


class QuarterTurnActivation(torch.nn.BatchNorm2d):
    """Batch normalisation shared by the rotations, and a ReLU, less what the two make of an empty canvas.

    Empty canvas thus stays 0 through every layer. Padding looks like it, so no filter can tell where the image ends,
    and a larger canvas changes nothing.

    It takes the arguments of `torch.nn.BatchNorm2d`, with the number of filters as `num_features`.
    """

    running_mean: Tensor
    running_var: Tensor

    def forward(self, input: Tensor) -> Tensor:
        batch, channels, height, width = input.shape
        # In channels-last memory these reshapes copy nothing.
        by_filter = input.permute(0, 2, 3, 1).reshape(batch, height, width * TURNS, channels // TURNS)
        empty = (self.bias - self.weight * self.running_mean * (self.running_var + self.eps).rsqrt()).relu().detach()
        active = super().forward(by_filter.permute(0, 3, 1, 2)).relu_().permute(0, 2, 3, 1)
        active = active.reshape(batch, height, width, channels)
        return (active - empty.repeat(TURNS).to(active.dtype)).permute(0, 3, 1, 2)
