"""Turns Python functions into cached, threaded machine code. This imports numba, so import it late.

    @kernel
    def double(part, parts, source, target, count):
        for k in range(*share(count, part, parts)):
            target[k] = 2 * source[k]

    double(parts_for(x.numel(), grain=50_000), x, y, x.numel())

A kernel takes CPU tensors and integers. It sees a tensor as a bare pointer to its first number, with neither shape nor
bounds: the caller answers for the layout. Parts may run in any order and on any thread, so they must not share output.
"""

import hashlib
import pickle
from array import array
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from capsnet.ops.cpu.threads import MAX_ARGUMENTS, run_parts

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Fused multiply-adds, but no freedom to reorder sums or to assume that numbers are finite.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}
_TYPES = {
    None: types.int64,
    torch.float32: types.CPointer(types.float32),
    torch.float64: types.CPointer(types.float64),
    torch.int64: types.CPointer(types.int64),
}


def subroutine(function: _Function) -> _Function:
    """A function that only kernels call. It is compiled and cached as part of them."""
    return cast(_Function, numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS))


@intrinsic
def compile_as_written(_: Any) -> Any:
    """Keep LLVM from unrolling, vectorising and inlining the calling function. That only slows code tuned by hand."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.add("optsize")
        builder.function.attributes.add("noinline")

    return types.void(), emit


@subroutine
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and the end of this part's share of range(count)."""
    return count * part // parts, count * (part + 1) // parts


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
        code = compiled.get(dtypes) or compiled.setdefault(dtypes, _compile(function, [*map(_TYPES.get, dtypes)]))
        run_parts(code.address, parts, [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments])

    return launch


def staged_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Make function(part, parts, stage, *records) callable as (parts, stages, dtype, *records).

    Every part ends a stage before any starts the next. A record is a named tuple with fields annotated `Tensor` or
    `int`, and its tensors have the given dtype. The function gets a pointer to it, which holds pointers and integers.
    """
    compiled: dict[torch.dtype, Any] = {}

    def launch(parts: int, stages: int, dtype: torch.dtype, *records: Any) -> None:
        code = compiled.get(dtype) or compiled.setdefault(
            dtype, _compile(function, [types.int64, *[_record_type(type(record), dtype) for record in records]])
        )
        packed = [array("q", [x if isinstance(x, int) else _address(x, dtype) for x in record]) for record in records]
        run_parts(code.address, parts, [0, *[words.buffer_info()[0] for words in packed]], stages)

    return launch


def _record_type(record: Any, dtype: torch.dtype) -> Any:
    fields = [_TYPES[None if kind is int else dtype] for kind in record.__annotations__.values()]
    return types.CPointer(types.BaseTuple.from_types(fields, record))


def _address(tensor: Tensor, dtype: torch.dtype) -> int:
    if tensor.dtype is not dtype:
        raise TypeError(f"A kernel for {dtype} was given a {tensor.dtype} tensor.")
    return tensor.data_ptr()


def _compile(function: Callable[..., None], arguments: list[Any]) -> Any:
    signature = types.void(types.int64, types.int64, *arguments)
    # numba files its cache under the function's name, and notices edits to that function's file alone. So the name
    # carries all else that shapes the code, which also keeps processes from racing for one file with different content.
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    folders = (Path(__file__).parent, Path(function.__code__.co_filename).parent)
    identity = (signature, [x for x in constants if isinstance(x, (int, float, str, tuple))], *map(_sources, folders))
    renamed = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    renamed.__qualname__ = f"{function.__name__}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    try:
        return numba.cfunc(signature, cache=True, **_OPTIONS)(renamed)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # nowhere to write, or a damaged cache
        return numba.cfunc(signature, **_OPTIONS)(renamed)


@cache
def _sources(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()
