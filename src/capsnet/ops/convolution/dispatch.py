"""The choice between the direct convolution and the transform path."""

from collections.abc import Sequence

from torch import Tensor

from capsnet.errors import CapsnetError, format_shape
from capsnet.ops.convolution.checks import check_backend, check_shapes, per_axis
from capsnet.ops.convolution.reference import direct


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
    if rank not in (1, 2, 3):
        raise CapsnetError(f"A convolution's weight needs 3, 4 or 5 axes, and is {format_shape(weight.shape)}.")
    stride = per_axis("stride", stride, rank, least=1)
    padding = per_axis("padding", padding, rank, least=0)
    check_backend(backend)
    check_shapes(x, weight, bias, padding)
    if backend == "transform":
        raise CapsnetError("The transform back end cannot serve this call. Use backend='auto'.")
    return direct(x, weight, bias, stride, padding, relu_input)
