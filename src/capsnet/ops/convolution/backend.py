"""The convolution as a PyTorch operator, each of whose passes takes its own path.

The kernels give the value and the first backward derivative. Higher derivatives go to the direct path.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from capsnet.ops.convolution import reference
from capsnet.ops.convolution.choice import choose
from capsnet.ops.convolution.memory import dense_strides, output_strides, with_strides
from capsnet.ops.convolution.shape import Shape
from capsnet.ops.derivatives import is_transformed


def _path(name: str) -> Any:
    """A module with `forward` and `backward`. Those with kernels import numba, so they wait until they are needed."""
    return import_module(f"{__package__}.{name}")


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int], relu: bool, backend: str
) -> Tensor:
    shape = Shape.of(x, weight, stride, padding)
    bias = None if bias is None else bias.contiguous()
    return _path(choose(shape, backend, torch.get_num_threads()).forward).forward(x, weight, bias, shape, relu)


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int], relu: bool, backend: str,
    wanted: list[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    shape = Shape.of(x, weight, stride, padding)
    paths = choose(shape, backend, torch.get_num_threads())[1:]
    results = [x.new_empty(0), x.new_empty(0)]
    for name in dict.fromkeys(paths):
        served = [wants and path == name for wants, path in zip(wanted, paths, strict=True)]
        if any(served):
            grads = _path(name).backward(grad, x, weight, shape, relu, served)
            for index, operand in enumerate((x, weight)):
                if served[index]:
                    results[index] = with_strides(grads[index], dense_strides(operand))
    return tuple(results)


def _forward_shape(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int], *_: Any
) -> Tensor:
    shape = Shape.of(x, weight, stride, padding)
    return x.new_empty_strided((shape.batch, shape.out_channels, *shape.out_size), output_strides(shape))


def _backward_shapes(grad: Tensor, x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    operands = zip((x, weight), others[-1], strict=True)
    return tuple(torch.empty_like(operand) if wants else x.new_empty(0) for operand, wants in operands)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[3:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    stride, padding, relu, _ = ctx.options
    wanted = list(ctx.needs_input_grad[:2])
    if torch.is_grad_enabled() or is_transformed(grad) or torch._C._functorch.is_legacy_batchedtensor(grad):
        grads = reference.backward(grad, x, weight, Shape.of(x, weight, stride, padding), relu, wanted)
    else:
        grads = torch.ops.capsnet.convolution_backward.default(grad, x, weight, *ctx.options, wanted)
    bias_grad = grad.sum((0, *range(2, grad.dim()))) if ctx.needs_input_grad[2] else None
    return *(result if wants else None for result, wants in zip(grads, wanted, strict=True)), bias_grad, *[None] * 4


# `torch.library.custom_op` would import the whole of torch's compiler on its first call.
_FORWARD, _BACKWARD = "capsnet::convolution", "capsnet::convolution_backward"
_OPTIONS = "int[] stride, int[] padding, bool relu, str backend"
torch.library.define(
    _FORWARD, f"(Tensor x, Tensor weight, Tensor? bias, {_OPTIONS}) -> Tensor", tags=torch.Tag.pt2_compliant_tag
)
torch.library.define(
    _BACKWARD,
    f"(Tensor grad, Tensor x, Tensor weight, {_OPTIONS}, bool[] wanted) -> (Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.impl(_FORWARD, "cpu", _forward)
torch.library.impl(_BACKWARD, "cpu", _backward)
torch.library.register_fake(_FORWARD, _forward_shape)
torch.library.register_fake(_BACKWARD, _backward_shapes)
torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_remember)

convolve = torch.ops.capsnet.convolution.default
