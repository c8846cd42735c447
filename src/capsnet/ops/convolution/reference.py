"""PyTorch's direct convolution: the specification of the other paths."""

import torch
from torch import Tensor
from torch.nn import functional

from capsnet.ops.convolution.shape import Gradients, Shape, Sizes, channels_last_strides, output_strides, with_strides

_BY_RANK = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}


def direct(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, relu_input: bool) -> Tensor:
    return _BY_RANK[len(stride)](x.relu() if relu_input else x, weight, bias, stride, padding)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, relu_input: bool, *_: object) -> Tensor:
    """The direct convolution as one pass of a call whose other passes take other paths."""
    if x.dim() > 3:  # the result then follows the input's layout
        x = with_strides(x, channels_last_strides(shape.in_channels, shape.size))
    return with_strides(direct(x, weight, bias, shape.stride, shape.padding, relu_input), output_strides(shape))


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, shape: Shape, relu_input: bool, wanted: list[bool], *_: object
) -> Gradients:
    """The gradients of x and of the weight. They can be differentiated again."""
    rank = len(shape.size)
    geometry = (shape.stride, shape.padding, (1,) * rank, False, (0,) * rank, 1)
    x_grad, weight_grad, _bias_grad = torch.ops.aten.convolution_backward(
        grad, x.relu() if relu_input else x, weight, None, *geometry, [*wanted, False]
    )
    if wanted[0] and relu_input:
        x_grad = torch.ops.aten.threshold_backward(x_grad, x, 0)
    return x_grad, weight_grad
