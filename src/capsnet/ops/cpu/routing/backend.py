"""The kernels as a PyTorch operator, and as a back end of `dynamic_routing`.

They give the value and the first backward derivative. Higher and forward derivatives, and the transforms of
`torch.func`, go to torch operations, which have them all.
"""

from typing import Any

import torch
from torch import Tensor

from capsnet.ops import factored, reference
from capsnet.ops.call import Backend, Call
from capsnet.ops.checks import is_exporting
from capsnet.ops.cpu import JIT_DISABLED
from capsnet.ops.derivatives import is_transformed, register_derivatives


def route(call: Call) -> Tensor:
    if is_transformed(call.u, call.weight, call.prior, call.bias):
        return (reference if reference.votes_are_small(call.u, call.weight) else factored).route(call)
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


def _forward(
    u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, passes: int, leaky: bool, detach: bool
) -> tuple[Tensor, ...]:
    from capsnet.ops.cpu.routing import forms

    return forms.forward(u, weight, prior, bias, passes, leaky)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    from capsnet.ops.cpu.routing import forms

    return forms.backward(*arguments)


def _forward_shapes(
    u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, passes: int, leaky: bool, detach: bool
) -> tuple[Tensor, ...]:
    from capsnet.ops.cpu.routing import forms

    return tuple(map(u.new_empty, [(u.shape[0], *weight.shape[1:3]), *forms.saved_shapes(u, weight, passes)]))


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
register_derivatives(torch.ops.capsnet.cpu_routing.default, torch.ops.capsnet.cpu_routing_backward.default)
