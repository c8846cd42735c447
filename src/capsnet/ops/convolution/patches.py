"""The patch path: the direct sum as one matrix product, whose rows are the map's patches. This loads numba.

It multiplies as often as PyTorch does, and wins where that is far from its peak: few channels, or few samples under
large weights.
"""

from torch import Tensor

from capsnet.ops.convolution.matmul import IndexedMatrix, matmul, matmul_split_k, offsets
from capsnet.ops.convolution.shape import Gradients, Shape, channels_last_strides, empty_output


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, relu_input: bool, *_: object) -> Tensor:
    # A patch is read in the order of the weights, so the smaller of the two is rearranged to suit the other.
    channels_last = weight.numel() < x.numel()
    matrix = weight.movedim(1, -1).flatten(1).T.contiguous() if channels_last else weight.flatten(1).T
    y = empty_output(x, shape)
    patches = _patches(x, shape, relu_input, channels_last)
    matmul(offsets((1,), (1,)), patches, matrix[None], y.movedim(1, -1).flatten(0, -2)[None], bias=bias)
    return y


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, shape: Shape, relu_input: bool, wanted: list[bool], *_: object
) -> Gradients:
    """The weight's gradient alone. For the input's, PyTorch is as fast."""
    values, corners, taps, _pitch = _patches(x, shape, relu_input, channels_last=True)
    sums = matmul_split_k(IndexedMatrix(values, taps, corners), grad.movedim(1, -1).contiguous().flatten(0, -2))
    return None, sums.unflatten(0, (*shape.kernel, shape.in_channels)).movedim((-1, -2), (0, 1))


def _patches(x: Tensor, shape: Shape, relu: bool, channels_last: bool) -> IndexedMatrix:
    """A row for each output position, and a column for each number in its patch."""
    x = _padded(x, shape, relu, channels_last)
    sample, channel, *axes = x.stride()
    steps = [stride * step for stride, step in zip(axes, shape.stride, strict=True)]
    corners = offsets((shape.batch, *shape.out_size), (sample, *steps))
    if channels_last:
        return IndexedMatrix(x, corners, offsets((*shape.kernel, shape.in_channels), (*axes, channel)))
    return IndexedMatrix(x, corners, offsets((shape.in_channels, *shape.kernel), (channel, *axes)))


def _padded(x: Tensor, shape: Shape, relu: bool, channels_last: bool) -> Tensor:
    """The input after its ReLU and its padding, dense and in the layout asked for."""
    if not relu and not any(shape.padding) and (x.movedim(1, -1) if channels_last else x).is_contiguous():
        return x
    size = (shape.batch, shape.in_channels, *shape.padded_size)
    padded = x.new_empty_strided(size, channels_last_strides(size[1], size[2:])) if channels_last else x.new_empty(size)
    if any(shape.padding):
        padded.zero_()
    interior = padded
    for dim, pad in enumerate(shape.padding, 2):
        interior = interior.narrow(dim, pad, x.shape[dim])
    interior.copy_(x)
    return padded.relu_() if relu else padded
