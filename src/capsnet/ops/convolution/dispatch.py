"""The convolution's arguments, and the choice between PyTorch's own and the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from capsnet.errors import CapsnetError, format_shape
from capsnet.ops.checks import is_autocasting, is_exporting
from capsnet.ops.convolution.backend import convolve
from capsnet.ops.convolution.checks import check_backend, check_operands, per_axis
from capsnet.ops.convolution.choice import DIRECT, choose
from capsnet.ops.convolution.reference import direct
from capsnet.ops.convolution.shape import Shape, Sizes
from capsnet.ops.convolution.tiling import MOST_TAPS, can_transform
from capsnet.ops.cpu import JIT_DISABLED
from capsnet.ops.derivatives import is_transformed

_PLAIN = (Tensor, torch.nn.Parameter)  # other subclasses, such as distributed tensors, know only PyTorch's convolution


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    relu_input: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Convolve x (B, C, *size) with weight (O, C, *kernel), as `torch.nn.functional.conv1d`, `2d` or `3d` does."""
    rank = weight.dim() - 2
    if rank not in (1, 2, 3) or 0 in weight.shape:
        raise CapsnetError(
            f"A convolution's weight needs 3, 4 or 5 axes, none of them empty, and is {format_shape(weight.shape)}."
        )
    stride = per_axis("stride", stride, rank, least=1)
    padding = per_axis("padding", padding, rank, least=0)
    check_backend(backend)
    check_operands(x, weight, bias, padding)
    if backend == "auto":
        use_kernels = _refusal(x, weight, stride, backend) is None and _is_preferred(x, weight, stride, padding)
    else:
        use_kernels = backend != "reference"
        if use_kernels and (refusal := _refusal(x, weight, stride, backend)) is not None:
            raise CapsnetError(f"The {backend!r} back end cannot serve this call: {refusal}. Use backend='auto'.")
    if not use_kernels or is_transformed(x, weight, bias):
        return direct(x, weight, bias, stride, padding, relu_input)
    bias = None if bias is None else bias.to(weight.dtype)  # under autocast, the kernels keep the weight's precision
    return convolve(x.to(weight.dtype), weight, bias, stride, padding, bool(relu_input), backend)


def _refusal(x: Tensor, weight: Tensor, stride: Sizes, backend: str) -> str | None:
    """Why the kernels cannot serve the call, if they cannot."""
    if not x.is_cpu:
        return f"it needs tensors on the CPU, and these are on {x.device}"
    if weight.dtype not in (torch.float32, torch.float64):
        return f"it needs float32 or float64, and the weight is {weight.dtype}"
    if is_exporting():
        return "its kernels cannot be exported"
    if JIT_DISABLED:
        return "it needs numba's compiler, which NUMBA_DISABLE_JIT has turned off"
    if backend == "transform" and not can_transform(weight.shape[2:], stride):
        return f"it takes kernels of up to {MOST_TAPS} times the stride, and this is {format_shape(weight.shape[2:])}"
    return None


def _is_preferred(x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes) -> bool:
    if weight.dtype != torch.float32 or is_autocasting(x.device):
        return False
    if torch.compiler.is_compiling():
        return True  # sizes may be symbols here, so the operator chooses when it runs
    if type(x) not in _PLAIN or type(weight) not in _PLAIN:
        return False
    paths = choose(Shape.of(x, weight, stride, padding), "auto", torch.get_num_threads())
    if paths.forward != "reference":
        return True
    # The operator's result has its channels last, and a quicker gradient alone does not pay for the copy.
    same_layout = x.dim() > 3 and paths != DIRECT and x.movedim(1, -1).is_contiguous()
    return same_layout and torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
