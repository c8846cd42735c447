"""Building a model for its sizes alone, before any memory is spent on it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FILLS = {"normal_", "uniform_", "kaiming_uniform_", "mul_", "div_", "add_", "sub_", "clamp_", "erfinv_"}
_ARITHMETIC = {"add", "sub", "mul", "div"}


class _WithoutValues(TorchFunctionMode):
    """Skips the usual ways to give a weight its starting values, since a meta tensor has none.

    PyTorch imports its compiler to run them there, which takes longer than all else in opening a small model.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", None), kwargs or {}
        first = args[0] if args else kwargs.get("tensor")
        if isinstance(first, torch.Tensor) and first.is_meta and first.is_floating_point():
            if name in _FILLS:
                return first
            if name in _ARITHMETIC and len(args) == 2 and isinstance(args[1], int | float):
                return first.new_empty(first.shape)
        return torch.empty(*args) if name == "randn" and not kwargs else func(*args, **kwargs)


@contextmanager
def outline_only() -> Iterator[None]:
    """Modules made within have the shapes of their weights, on the meta device, and no values."""
    with torch.device("meta"), _WithoutValues():
        yield
