"""Convolutions for signals, images and volumes: the layer, the first capsules, and the fusion of layers in a row."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.types import Device

from capsnet import ops
from capsnet.ops.checks import check_backend, check_counts, check_rank, per_axis
from capsnet.ops.convolution import convolution
from capsnet.ops.convolution.dispatch import BACKENDS
from capsnet.ops.internals import has_hooks
from capsnet.ops.normalisation import batch_norm_activation
from capsnet.ops.operators import is_exporting

BATCH_NORMS = {1: torch.nn.BatchNorm1d, 2: torch.nn.BatchNorm2d, 3: torch.nn.BatchNorm3d}
ACTIVATIONS = {"relu": torch.nn.ReLU, "silu": torch.nn.SiLU}

_FEWEST_FOLDED = 2**15  # input values; on fewer, rescaling the filters takes longer than the sweep


class Convolution(torch.nn.Module):
    """`torch.nn.Conv1d`, `Conv2d` or `Conv3d` by `rank`, with the same parameters, and faster on a CPU.

    The output is (B, out_channels, *size), in any memory format.

    Args:
        rank: The number of axes: 1 for signals, 2 for images, 3 for volumes.
        in_channels: The channels of the input.
        out_channels: The channels of the output.
        kernel_size: The size of the window, for all axes or for each.
        stride: The step from one window to the next.
        padding: The positions added at each end of an axis.
        bias: Learn a bias for each channel.
        relu_input: Apply a ReLU to the input first, which the fast convolution fuses.
        backend: "auto", "reference", "transform", "winograd" or "patches".
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    def __init__(
        self,
        rank: int,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, ...],
        *,
        stride: int | tuple[int, ...] = 1,
        padding: int | tuple[int, ...] = 0,
        bias: bool = True,
        relu_input: bool = False,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_rank(rank)
        check_counts(in_channels=in_channels, out_channels=out_channels)
        check_backend(backend, BACKENDS, "convolution back end")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = per_axis("kernel_size", kernel_size, rank, least=1)
        self.stride = per_axis("stride", stride, rank, least=1)
        self.padding = per_axis("padding", padding, rank, least=0)
        self.relu_input = relu_input
        self.backend = backend
        shape = out_channels, in_channels, *self.kernel_size
        self.weight = torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The same numbers as PyTorch's own convolutions draw."""
        torch.nn.Conv1d.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(x, self.weight, self.bias)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """With other parameters in place of its own."""
        return convolution(
            x, weight, bias, stride=self.stride, padding=self.padding, relu_input=self.relu_input, backend=self.backend
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding}, bias={self.bias is not None}, relu_input={self.relu_input}"
        )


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
        backend: The convolution's: "auto", "reference", "transform", "winograd" or "patches".
        device: Where the parameters are made.
        dtype: The parameters' dtype.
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
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(types=types, dim=dim)
        self.types = types
        self.dim = dim
        self.convolution = Convolution(
            rank, in_channels, types * dim, kernel_size, stride=stride, padding=padding, bias=not batch_norm,
            relu_input=relu_input, backend=backend, device=device, dtype=dtype,
        )  # fmt: skip
        self.norm = BATCH_NORMS[rank](types * dim, device=device, dtype=dtype) if batch_norm else torch.nn.Identity()
        self.squash = squash

    def forward(self, features: Tensor) -> Tensor:
        maps = normalised(self.convolution(features), self.norm)
        return self.squash(maps.flatten(2).transpose(1, 2).unflatten(2, (self.types, self.dim)).flatten(1, 2))

    def extra_repr(self) -> str:
        return f"types={self.types}, dim={self.dim}"


class FusedSequential(torch.nn.Sequential):
    """A `Sequential` whose batch norms join an activation beside them in training, and else the convolution before.

    The layers and their weights stay as they are. One that has a hook runs by itself.
    """

    def forward(self, input: Tensor) -> Tensor:
        x, layers = input, list(self)
        while layers:
            is_pair = len(layers) > 1 and not any(map(has_hooks, layers[:2]))
            joint = _joint(x, *layers[:2]) if is_pair else None
            x, layers = (layers[0](x), layers[1:]) if joint is None else (joint, layers[2:])
        return x


def normalised(x: Tensor, norm: torch.nn.Module, activation: Literal["none", "relu"] = "none") -> Tensor:
    """`norm(x)` and the activation, in the kernels if it is a batch norm in training."""
    if _is_usual_norm(norm) and norm.training and not has_hooks(norm):
        return _by_batch(x, norm, activation)
    return norm(x).relu_() if activation == "relu" else norm(x)


def _joint(x: Tensor, first: Any, second: Any) -> Tensor | None:
    """What the two layers make of x, if they can run as one."""
    if _is_usual_norm(first) and first.training:
        for name, kind in ACTIVATIONS.items():
            if type(second) is kind:
                return _by_batch(x, first, name)
    if type(first) is torch.nn.ReLU and not first.inplace and _is_usual_norm(second) and second.training:
        return _by_batch(x, second, "relu before")
    if type(first) is Convolution and _is_usual_norm(second) and not second.training and _is_worth_folding(x, first):
        scale = second.weight * (second.running_var + second.eps).rsqrt()
        weight, bias = first.weight * scale.view(-1, *[1] * (x.ndim - 1)), second.bias - scale * second.running_mean
        return first.convolve(x, weight, bias)
    return None


def _by_batch(x: Tensor, norm: Any, activation: str) -> Tensor:
    norm.num_batches_tracked.add_(1)
    vectors = norm.weight, norm.bias, norm.running_mean, norm.running_var
    return batch_norm_activation(x, *vectors, norm.momentum, norm.eps, activation)


def _is_usual_norm(layer: Any) -> bool:
    return type(layer) in BATCH_NORMS.values() and layer.affine and layer.track_running_stats and bool(layer.momentum)


def _is_worth_folding(x: Tensor, layer: Convolution) -> bool:
    if torch.is_grad_enabled() or is_exporting() or torch.compiler.is_compiling() or layer.bias is not None:
        return False
    return x.is_cpu and x.dtype == torch.float32 and x.numel() >= max(_FEWEST_FOLDED, 2 * layer.weight.numel())
