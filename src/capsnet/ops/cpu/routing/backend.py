"""The kernels as a PyTorch operator, and as a back end of `dynamic_routing`.

They give the value and the first backward derivative. Higher and forward derivatives, and the transforms of
`torch.func`, go to the factored path, which has them all.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from capsnet.ops import factored
from capsnet.ops.call import Backend, Call
from capsnet.ops.checks import is_exporting
from capsnet.ops.cpu import JIT_DISABLED


def route(call: Call) -> Tensor:
    if _is_transformed(call.u, call.weight, call.prior, call.bias):
        return factored.route(call)
    return torch.ops.capsnet.cpu_routing.default(*call.widened())[0].to(call.dtype)


def refusal(call: Call) -> str | None:
    if not call.u.is_cpu:
        return f"it needs tensors on the CPU, and these are on {call.u.device}"
    if is_exporting():
        return "its kernels cannot be exported"
    if JIT_DISABLED:
        return "it needs numba's compiler, which NUMBA_DISABLE_JIT has turned off"
    return None


BACKEND = Backend(route, refusal)


def _is_transformed(*tensors: Tensor | None) -> bool:
    if torch._C._are_functorch_transforms_active():
        return True
    return any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def _forward(
    u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, passes: int, leaky: bool, detach: bool
) -> tuple[Tensor, ...]:
    from capsnet.ops.cpu.routing import launch

    return launch.forward(u, weight, prior, bias, passes, leaky)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    from capsnet.ops.cpu.routing import launch

    return launch.backward(*arguments)


def _forward_shapes(
    u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, passes: int, leaky: bool, detach: bool
) -> tuple[Tensor, ...]:
    from capsnet.ops.cpu.routing import launch

    return tuple(map(u.new_empty, [(u.shape[0], *weight.shape[1:3]), *launch.saved_shapes(u, weight, passes)]))


def _backward_shapes(grad: Tensor, u: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    shapes = (u.shape, weight.shape, (u.shape[1], weight.shape[1]), weight.shape[1:3])
    return tuple(u.new_empty(shape if wanted else (0,)) for shape, wanted in zip(shapes, others[-1], strict=True))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 7
    u, weight, prior, bias, state, votes = ctx.saved_tensors
    _, leaky, detach = ctx.options
    wanted = list(ctx.needs_input_grad[:4])
    if torch.is_grad_enabled() or _is_transformed(grad):
        grads = _factored_gradients(grad, Call(u, weight, prior, bias, *ctx.options), wanted)
    else:
        grads = torch.ops.capsnet.cpu_routing_backward.default(
            grad, u, weight, prior, state, votes, leaky, detach, wanted
        )
    return *(x if wants else None for x, wants in zip(grads, wanted, strict=True)), None, None, None


def _factored_gradients(grad: Tensor, call: Call, wanted: list[bool]) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that where one operand was computed from another, that path is not counted twice.
        operands: list[Any] = [None if x is None else x.view_as(x) for x in call[:4]]
        parents = factored.route(Call._make([*operands, *call[4:]]))
    inputs = [x for x, wants in zip(operands, wanted, strict=True) if wants]
    grads = iter(torch.autograd.grad(parents, inputs, grad, create_graph=create_graph))
    return [next(grads) if wants else None for wants in wanted]


# `torch.library.custom_op` would import the whole of torch's compiler on its first call.
_FORWARD, _BACKWARD = "capsnet::cpu_routing", "capsnet::cpu_routing_backward"
torch.library.define(
    _FORWARD,
    "(Tensor u, Tensor weight, Tensor? prior, Tensor? bias, int passes, bool leaky, bool detach)"
    " -> (Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.define(
    _BACKWARD,
    "(Tensor grad, Tensor u, Tensor weight, Tensor? prior, Tensor state, Tensor votes, bool leaky, bool detach,"
    " bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.impl(_FORWARD, "cpu", _forward)
torch.library.impl(_BACKWARD, "cpu", _backward)
torch.library.register_fake(_FORWARD, _forward_shapes)
torch.library.register_fake(_BACKWARD, _backward_shapes)
torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_remember)
