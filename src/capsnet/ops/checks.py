"""Checks on the arguments of routing, shared by `dynamic_routing` and `Votes`."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from capsnet.errors import CapsnetError, format_shape, unknown_name

BACKEND_NAMES = ("auto", "reference", "factored", "cpu", "triton")


def describe(value: object) -> str:
    """A value as an error message names it."""
    if not isinstance(value, Tensor):
        return f"a value of type {type(value).__name__}"
    return f"a {value.dtype} tensor of shape {format_shape(value.shape) or '()'}"


def is_exporting() -> bool:
    """Whether a graph is being recorded for another runtime, which knows only plain torch operations."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_autocasting(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def check_backend(backend: str) -> None:
    if backend not in BACKEND_NAMES:
        raise unknown_name("back end", backend, BACKEND_NAMES)


def check_iterations(iterations: int) -> None:
    if isinstance(iterations, bool) or not isinstance(iterations, int) or iterations < 1:
        raise CapsnetError(f"iterations counts weighted sums, so it must be an integer from 1 up, not {iterations!r}.")


def check_votes(children: Tensor, weight: Tensor, mask: Tensor | None, shared: bool) -> None:
    """Check that `weight` can turn `children` into votes."""
    if not isinstance(children, Tensor) or children.ndim != 3 or not children.is_floating_point():
        raise CapsnetError(f"The children must be a floating-point tensor (B, I, D), and are {describe(children)}.")
    if not isinstance(weight, Tensor) or weight.ndim != 4 or 0 in weight.shape:
        raise CapsnetError(f"The weight must be a tensor (I, J, E, D) with no empty axis, and is {describe(weight)}.")
    batch, count, width = children.shape
    matrices = weight.shape[0]
    if weight.shape[3] != width:
        raise CapsnetError(
            f"The weight ({format_shape(weight.shape)}) takes children of {weight.shape[3]} numbers, and these "
            f"({format_shape(children.shape)}) have {width}. Lay out children as (B, I, D), the weight as (I, J, E, D)."
        )
    if shared and (count == 0 or count % matrices):
        raise CapsnetError(
            f"With shared matrices every position holds one child of each of the {matrices} types, "
            f"so the number of children must be a positive multiple of {matrices}, and it is {count}."
        )
    if not shared and count != matrices:
        raise CapsnetError(
            f"The weight has matrices for {matrices} children, and there are {count}. "
            "Give it one set for each child, or share them between positions with shared=True."
        )
    check_operand("weight", weight, "I, J, E, D", weight.shape, children)
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != (batch, count):
            raise CapsnetError(
                f"The mask must be a torch.bool tensor (B, I) = {batch}×{count}, True where a child is present, "
                f"and is {describe(mask)}."
            )
        _check_device("mask", mask, children)


def check_operand(name: str, value: Tensor, axes: str, shape: tuple[int, ...], children: Tensor) -> None:
    """Check that `value` has this shape and can be combined with the children."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.shape != shape:
        raise CapsnetError(
            f"The {name} must be a floating-point tensor ({axes}) = {format_shape(shape)}, and is {describe(value)}."
        )
    _check_device(name, value, children)
    if value.dtype != children.dtype and not is_autocasting(children.device):
        raise CapsnetError(
            f"The {name} is {value.dtype} and the children are {children.dtype}. "
            "Convert one with .to(), or use torch.autocast."
        )


def _check_device(name: str, value: Tensor, children: Tensor) -> None:
    if value.device != children.device:
        raise CapsnetError(
            f"The {name} is on {value.device} and the children are on {children.device}. Move one with .to()."
        )
