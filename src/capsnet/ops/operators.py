"""How kernels become PyTorch operators, and when plain torch operations must serve instead."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

PLAIN_TYPES = (Tensor, torch.nn.Parameter)  # other subclasses, such as distributed tensors, know only torch operations

_JIT_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")  # kernels cannot run as plain Python
_HAS_TRITON = find_spec("triton") is not None


def define_operator(name: str, schema: str, devices: list[str], function: Callable[..., Any], fake: Any) -> Any:
    """Define `torch.ops.capsnet.<name>`. torch's `custom_op` would import the whole compiler when first called."""
    torch.library.define(f"capsnet::{name}", schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(f"capsnet::{name}", devices, function)
    torch.library.register_fake(f"capsnet::{name}", fake)
    return getattr(torch.ops.capsnet, name).default


def is_exporting() -> bool:
    """Whether a graph is being recorded for another runtime, which knows only plain torch operations."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_transformed(*tensors: Tensor | None) -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. Kernels serve neither."""
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    )


def is_plain_backward(grad: Tensor) -> bool:
    """Whether a backward pass is neither recorded for a higher derivative, nor transformed, nor batched."""
    return not (torch.is_grad_enabled() or is_transformed(grad) or torch._C._functorch.is_legacy_batchedtensor(grad))


def why_no_cpu_kernels(x: Tensor) -> str | None:
    if not x.is_cpu:
        return f"it needs tensors on the CPU, and these are on {x.device}"
    if is_exporting():
        return "its kernels cannot be exported"
    if _JIT_DISABLED:
        return "it needs numba's compiler, which NUMBA_DISABLE_JIT has turned off"
    return None


def why_no_triton(x: Tensor, dtype: torch.dtype) -> str | None:
    if not (x.is_cuda or (x.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")):
        return f"it needs tensors on an NVIDIA GPU, and these are on {x.device}"
    if not _HAS_TRITON:
        return "it needs the triton package, which is not installed"
    if x.is_cuda and torch.version.hip is not None:
        return "it needs an NVIDIA GPU, and this is AMD's"
    # The compiler cannot trace this query. `auto` has made it before, or it would not trust the kernels.
    if x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.get_device_capability(x.device) < (8, 0):
        return f"it needs compute capability 8.0 or more, and this card is a {torch.cuda.get_device_name(x.device)}"
    if is_exporting():
        return "its kernels cannot be exported"
    if dtype == torch.float64:
        return "it computes in float32, and these tensors are float64"
    return None
