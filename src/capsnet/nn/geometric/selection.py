"""Working on some of a batch's objects (B, K) only, in operations that can be exported."""

from collections.abc import Iterable

import torch
from torch import Tensor

from capsnet.ops.internals import promise


def indices_of(wanted: Tensor, is_static: bool = False) -> Tensor:
    """Those that are wanted, and always the first, since no layer takes an empty batch. For static shapes, all."""
    indices = torch.arange(wanted.shape[0], device=wanted.device)
    if is_static:
        return indices
    indices = (wanted | (indices == 0)).nonzero().squeeze(1)
    promise(indices.shape[0] >= 1)  # an export cannot tell
    promise(indices.shape[0] < 2**31)  # or its bound on a product of two would overflow
    return indices


def either(condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """`torch.where` for each object (B, K), with all of its values."""
    if first.dtype == torch.bool:  # which ONNX Runtime cannot choose between
        return (condition & first) | (~condition & second)
    return torch.where(condition[(..., *[None] * (first.ndim - 2))], first, second)


def updated(old: Iterable[Tensor], new: Iterable[Tensor], chosen: Tensor, wanted: Tensor) -> list[Tensor]:
    """`new` holds the `chosen` objects of every image. Each image takes only those that it `wanted` (B, K)."""
    numbers = torch.arange(chosen.shape[0], device=chosen.device)
    places = chosen.new_zeros(wanted.shape[1]).scatter(0, chosen, numbers)
    return [either(wanted, after.index_select(1, places), before) for before, after in zip(old, new, strict=True)]
