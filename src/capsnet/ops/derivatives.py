"""Autograd for the operators of the fused back ends.

Their kernels give the value and the first backward derivative. Higher and forward derivatives, and the transforms of
`torch.func`, go to the factored path, which has them all.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from capsnet.ops import factored
from capsnet.ops.call import Call


def register_derivatives(forward: Any, backward: Any) -> None:
    """Make one operator the derivative of the other. They take and give:

    forward(u, weight, prior, bias, passes, leaky, detach, *settings) -> (parents, *state)
    backward(grad, u, weight, prior, *state, leaky, detach, *settings, wanted) -> four gradients, empty unless wanted
    """
    torch.library.register_fake(backward, _backward_shapes)
    torch.library.register_autograd(forward, partial(_differentiate, backward), setup_context=_remember)


def is_transformed(*tensors: Tensor | None) -> bool:
    if torch._C._are_functorch_transforms_active():
        return True
    return any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def _backward_shapes(grad: Tensor, u: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    shapes = (u.shape, weight.shape, (u.shape[1], weight.shape[1]), weight.shape[1:3])
    return tuple(u.new_empty(shape if wanted else (0,)) for shape, wanted in zip(shapes, others[-1], strict=True))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(backward: Any, ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * (4 + len(ctx.options))
    u, weight, prior, bias, *state = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:4])
    if torch.is_grad_enabled() or is_transformed(grad):
        grads = _factored_gradients(grad, Call(u, weight, prior, bias, *ctx.options[:3]), wanted)
    else:
        grads = backward(grad, u, weight, prior, *state, *ctx.options[1:], wanted)
    return *(x if wants else None for x, wants in zip(grads, wanted, strict=True)), *[None] * len(ctx.options)


def _factored_gradients(grad: Tensor, call: Call, wanted: list[bool]) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that where one operand was computed from another, that path is not counted twice.
        operands: list[Any] = [None if x is None else x.view_as(x) for x in call[:4]]
        parents = factored.route(Call._make([*operands, *call[4:]]))
    inputs = [x for x, wants in zip(operands, wanted, strict=True) if wants]
    grads = iter(torch.autograd.grad(parents, inputs, grad, create_graph=create_graph))
    return [next(grads) if wants else None for wants in wanted]
