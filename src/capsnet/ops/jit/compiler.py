"""Turns Python functions into machine code, with numba."""

import hashlib
import pickle
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from numba import types

from capsnet.ops.jit.simd import LANES, instruction

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Fused multiply-adds, but no freedom to reorder sums or to assume that numbers are finite.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}


def subroutine(function: _Function) -> _Function:
    """A function that only kernels call. It is compiled and cached as part of them."""
    return cast(_Function, numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS))


@instruction()
def compile_as_written(builder: Any) -> None:
    """Keep LLVM from unrolling, vectorising and inlining the calling function. That only slows code tuned by hand."""
    builder.function.attributes.add("optsize")
    builder.function.attributes.add("noinline")


def compile_kernel(function: Callable[..., None], arguments: list[Any]) -> Any:
    """The C function, cached on disk. It may call subroutines of its own folder and of this one."""
    signature = types.void(types.int64, types.int64, *arguments)
    # numba files its cache under the function's name, and notices edits to that function's file alone. So the name
    # carries all else that shapes the code, which also keeps processes from racing for one file with different content.
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    folders = (Path(__file__).parent, Path(function.__code__.co_filename).parent)
    identity = (
        signature,
        LANES,
        [x for x in constants if isinstance(x, (int, float, str, tuple))],
        *map(_sources, folders),
    )
    renamed = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    renamed.__qualname__ = f"{function.__name__}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    try:
        return numba.cfunc(signature, cache=True, **_OPTIONS)(renamed)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # nowhere to write, or a damaged cache
        return numba.cfunc(signature, **_OPTIONS)(renamed)


@cache
def _sources(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()
