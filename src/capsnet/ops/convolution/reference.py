"""PyTorch's direct convolution: the specification of the transform path."""

from torch import Tensor
from torch.nn import functional

Sizes = tuple[int, ...]

_BY_RANK = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


def direct(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, relu_input: bool) -> Tensor:
    return _BY_RANK[len(stride)](x.relu() if relu_input else x, weight, bias, stride, padding)
