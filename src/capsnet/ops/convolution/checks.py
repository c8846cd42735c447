"""Checks of a convolution's arguments."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from capsnet.errors import CapsnetError, format_shape, unknown_name
from capsnet.ops.checks import is_autocasting
from capsnet.ops.convolution.shape import Sizes

BACKENDS = ("auto", "reference", "transform", "patches")


def per_axis(name: str, value: int | Sequence[int], rank: int, *, least: int) -> Sizes:
    """One whole number for each axis of the map."""
    sizes: tuple[Any, ...] = tuple(value) if isinstance(value, (tuple, list)) else (value,) * rank
    if len(sizes) != rank or not all(isinstance(size, int) and size >= least for size in sizes):
        raise CapsnetError(f"{name} must be a whole number of {least} or more, or {rank} of them, and is {value!r}.")
    return sizes


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise unknown_name("convolution back end", backend, BACKENDS)


def check_operands(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sizes) -> None:
    if x.dim() != weight.dim() or x.shape[1] != weight.shape[1]:
        raise CapsnetError(
            f"This convolution needs a batch of {weight.dim() - 2}-dimensional maps with {weight.shape[1]} channels "
            f"on the second axis, and the input is {format_shape(x.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise CapsnetError(
            f"The bias needs a number for each of {weight.shape[0]} output channels, and is {format_shape(bias.shape)}."
        )
    axes = zip(x.shape[2:], padding, weight.shape[2:], strict=True)
    if any(size < 1 or size + 2 * pad < taps for size, pad, taps in axes):
        raise CapsnetError(
            f"A {format_shape(weight.shape[2:])} kernel does not fit a {format_shape(x.shape[2:])} map with padding "
            f"{format_shape(padding)}. Use a larger input, more padding or a smaller kernel."
        )
    for name, operand in (("weight", weight), ("bias", bias)):
        if operand is not None and operand.device != x.device:
            raise CapsnetError(
                f"The convolution's {name} is on {operand.device} and its input is on {x.device}. Move one with .to()."
            )
        if operand is not None and operand.dtype != x.dtype and not is_autocasting(x.device):
            raise CapsnetError(
                f"The convolution's {name} is {operand.dtype} and its input is {x.dtype}. "
                "Convert one with .to(), or use torch.autocast."
            )
