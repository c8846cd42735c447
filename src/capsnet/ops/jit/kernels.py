"""Runs Python functions as kernels that numba compiles, on as many threads as torch has.

    @kernel
    def double(part, parts, source, target, count):
        for k in range(*partition(count, part, parts)):
            target[k] = 2 * source[k]

    double(parts_for(x.numel(), grain=50_000), x, y, x.numel())

A kernel takes CPU tensors and integers. It sees a tensor as a bare pointer to its first number, with neither shape nor
bounds: the caller answers for the layout. Parts may run in any order and on any thread, so they must not share output.
"""

from array import array
from collections.abc import Callable
from typing import Annotated, Any

import torch
from numba import types
from torch import Tensor

from capsnet.ops.jit import threads
from capsnet.ops.jit.compiler import compile_kernel, subroutine
from capsnet.ops.jit.threads import MAX_ARGUMENTS

Indices = Annotated[Tensor, torch.int64]

_TYPES = {
    None: types.int64,
    torch.float32: types.CPointer(types.float32),
    torch.float64: types.CPointer(types.float64),
    torch.int64: types.CPointer(types.int64),
}


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Make function(part, parts, *arguments) callable as (parts, *arguments), which runs every part.

    It is compiled on its first call with each set of dtypes. To specialise on sizes, define it inside a cached factory:
    numbers and tuples that it closes over are constants to the compiler.
    """
    if function.__code__.co_argcount > 2 + MAX_ARGUMENTS:
        raise TypeError(f"A kernel takes at most {MAX_ARGUMENTS} arguments after part and parts.")
    compiled: dict[tuple[torch.dtype | None, ...], Any] = {}

    def launch(parts: int, *arguments: Any) -> None:
        dtypes = tuple([x.dtype if isinstance(x, Tensor) else None for x in arguments])
        code = compiled.get(dtypes) or compiled.setdefault(dtypes, compile_kernel(function, [*map(_TYPES.get, dtypes)]))
        threads.run_parts(code.address, parts, [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments])

    return launch


def staged_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Make function(part, parts, stage, *records) callable as (parts, stages, dtype, *records).

    Every part ends a stage before any starts the next. A record is a named tuple with fields annotated `int`,
    `Indices` or `Tensor`, which has the given dtype. The function gets a pointer to it, of pointers and integers.
    """
    compiled: dict[torch.dtype, Any] = {}

    def launch(parts: int, stages: int, dtype: torch.dtype, *records: Any) -> None:
        code = compiled.get(dtype) or compiled.setdefault(
            dtype, compile_kernel(function, [types.int64, *[_record_type(type(record), dtype) for record in records]])
        )
        packed = [array("q", [x if isinstance(x, int) else _address(x, dtype) for x in record]) for record in records]
        threads.run_parts(code.address, parts, [0, *[words.buffer_info()[0] for words in packed]], stages)

    return launch


def _record_type(record: Any, dtype: torch.dtype) -> Any:
    fields = [_TYPES[{int: None, Indices: torch.int64}.get(kind, dtype)] for kind in record.__annotations__.values()]
    return types.CPointer(types.BaseTuple.from_types(fields, record))


def _address(tensor: Tensor, dtype: torch.dtype) -> int:
    if tensor.dtype not in (dtype, torch.int64):
        raise TypeError(f"A kernel for {dtype} was given a {tensor.dtype} tensor.")
    return tensor.data_ptr()


@subroutine
def partition(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and the end of this part's share of range(count)."""
    return count * part // parts, count * (part + 1) // parts
