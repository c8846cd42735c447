"""The first capsules, read off a feature map."""

from collections.abc import Callable

import torch
from torch import Tensor

from capsnet import ops
from capsnet.nn.checks import check_counts
from capsnet.nn.convolution import Convolution
from capsnet.nn.fusion import BATCH_NORMS, normalised


class PrimaryCapsules(torch.nn.Module):
    """A convolution read as `types` capsules of `dim` numbers at each position: (B, C, *size) -> (B, I, dim).

    A capsule is `dim` consecutive channels at one position. Capsules are ordered by position, then type.

    Args:
        in_channels: The channels of the input.
        types: The number of capsules at each position.
        dim: The numbers in a capsule.
        kernel_size: The size of the window, for all axes or for each.
        rank: The number of axes: 1 for signals, 2 for images, 3 for volumes.
        stride: The step from one window to the next.
        padding: The positions added at each end of an axis.
        batch_norm: Normalise the channels before the squash.
        relu_input: Apply a ReLU to the input first; the fast convolution fuses it.
        squash: The function that brings a capsule to a length under 1.
        backend: The convolution's: "auto", "reference", "transform" or "patches".
    """

    def __init__(
        self,
        in_channels: int,
        types: int,
        dim: int,
        kernel_size: int | tuple[int, ...],
        *,
        rank: int = 2,
        stride: int | tuple[int, ...] = 1,
        padding: int | tuple[int, ...] = 0,
        batch_norm: bool = False,
        relu_input: bool = False,
        squash: Callable[[Tensor], Tensor] = ops.squash,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_counts(types=types, dim=dim)
        self.types = types
        self.dim = dim
        self.convolution = Convolution(
            rank,
            in_channels,
            types * dim,
            kernel_size,
            stride=stride,
            padding=padding,
            bias=not batch_norm,
            relu_input=relu_input,
            backend=backend,
        )
        self.norm = BATCH_NORMS[rank](types * dim) if batch_norm else torch.nn.Identity()
        self.squash = squash

    def forward(self, features: Tensor) -> Tensor:
        by_position = normalised(self.convolution(features), self.norm).flatten(2).transpose(1, 2)
        return self.squash(by_position.unflatten(2, (self.types, self.dim)).flatten(1, 2))

    def extra_repr(self) -> str:
        return f"types={self.types}, dim={self.dim}"
