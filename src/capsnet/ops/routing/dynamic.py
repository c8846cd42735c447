"""Routing by agreement: the arguments, the choice of back end, and the operators of the CPU and Triton kernels.

The kernels give the value and the first backward derivative. Higher and forward derivatives, and the transforms of
`torch.func`, go to the factored path, which has them all.
"""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.ops.checks import (
    check_backend,
    check_iterations,
    check_operand,
    check_votes,
    is_autocasting,
    without_autocast,
)
from capsnet.ops.operators import define_operator, is_exporting, is_transformed, why_no_cpu_kernels, why_no_triton
from capsnet.ops.routing import factored, reference
from capsnet.ops.routing.reference import Call
from capsnet.ops.routing.triton import selfcheck, tiling

_LEAST_WORK = 2**19  # multiply-adds of the votes. Fewer take under a millisecond, which no compilation would repay


def dynamic_routing(
    u: Tensor,
    weight: Tensor,
    *,
    iterations: int = 3,
    prior: Tensor | None = None,
    bias: Tensor | None = None,
    leaky: bool = False,
    mask: Tensor | None = None,
    shared: bool = False,
    detach_agreement: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Route children to parents by agreement (Sabour, Frosst and Hinton 2017).

    Args:
        u: The children, (B, I, D).
        weight: A matrix for each child and parent, (I, J, E, D); (T, J, E, D) if `shared`.
        iterations: The number of weighted sums. 1 means uniform couplings, or the prior's.
        prior: The starting logits, (I, J).
        bias: Added to each weighted sum before the squash, (J, E).
        leaky: Add a constant zero logit to the softmax, so that a child may go nowhere.
        mask: (B, I), True where a child is present. An absent child contributes nothing, whatever it holds.
        shared: Child i uses matrix i % T: children are ordered by position, then type.
        detach_agreement: Treat the agreement as a constant, so that gradients flow through the last pass only.
        backend: "auto", "reference", "factored", "cpu" or "triton". One that cannot serve the call raises.

    Returns:
        The parents, (B, J, E).
    """
    check_votes(u, weight, mask, shared)
    check_iterations(iterations)
    if prior is not None:
        check_operand("prior", prior, "I, J", (u.shape[1], weight.shape[1]), u)
    if bias is not None:
        check_operand("bias", bias, "J, E", weight.shape[1:3], u)
    if mask is not None:
        u = u.where(mask.unsqueeze(-1), 0)
    call = Call(u, weight, prior, bias, iterations, bool(leaky), bool(detach_agreement))
    backend = choose_backend(call, backend)
    if backend in ("cpu", "triton") and is_transformed(u, weight, prior, bias):
        backend = "reference" if backend == "cpu" and reference.votes_are_small(u, weight) else "factored"
    if backend == "cpu":
        is_training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call[:4])
        return _cpu_routing(*call.promoted(), is_training)[0].to(call.dtype)
    if backend == "triton":
        return _run_triton(call, _is_exact(call))
    with without_autocast(u.device):
        return (reference if backend == "reference" else factored).route(call)


def choose_backend(call: Call, name: str) -> str:
    """The back end that will serve the call. It depends on shapes, dtypes and devices, never on a timing."""
    if name == "auto":
        if is_exporting():
            return "reference"
        if not why_no_triton_kernels(call) and prefers_triton(call):
            return "triton"
        if why_no_cpu_kernels(call.u):
            return "factored"
        return "cpu" if call.u.shape[:2].numel() * call.weight.shape[1:].numel() >= _LEAST_WORK else "reference"
    check_backend(name)
    if name in ("reference", "factored"):
        return name
    if reason := why_no_cpu_kernels(call.u) if name == "cpu" else why_no_triton_kernels(call):
        raise CapsnetError(f"The {name!r} back end cannot serve this call: {reason}. Use backend='auto'.")
    return name


def why_no_triton_kernels(call: Call) -> str | None:
    u, (_, parents, parent_dim, child_dim) = call.u, call.weight.shape
    if reason := why_no_triton(u, call.dtype):
        return reason
    if not tiling.fits(child_dim, parent_dim):
        return f"it needs (D, E) within one of {tiling.LARGEST}, and they are ({child_dim}, {parent_dim})"
    sizes = [u.numel(), call.weight.numel(), u.shape[1] * parents]
    sizes += [call.iterations * u.shape[0] * u.shape[1], call.iterations * u.shape[0] * parents * parent_dim]
    for size in sizes:
        if size >= 2**31:
            return f"it indexes with 32 bits, and this layer needs a tensor of {size} numbers"
    return None


def prefers_triton(call: Call) -> bool:
    # One pass is one matrix product, which the factored path hands to cuBLAS. The interpreter is for tests.
    return call.iterations > 1 and call.u.is_cuda and is_verified(call)


def is_verified(call: Call) -> bool:
    return selfcheck.passes(_run_triton, call, _is_exact(call))


def _is_exact(call: Call) -> bool:
    """TF32 is as precise as float16 and as wide as bfloat16, so it serves a caller who has asked for either."""
    return call.dtype == torch.float32 and not is_autocasting(call.u.device)


def _run_triton(call: Call, exact: bool) -> Tensor:
    return _triton_routing(*call.promoted(), exact)[0].to(call.dtype)


def _define(name: str, devices: list[str], saved: list[str], settings: str = "") -> Any:
    """Define an operator and its derivative from the functions of `<name>.launch`, which is imported at the first call:

    forward(u, weight, prior, bias, passes, leaky, detach, *settings) -> (parents, *saved); `allocate` is its fake
    backward(grad, u, weight, prior, *saved, leaky, detach, *settings, wanted) -> four gradients, empty unless wanted
    """

    def late(function: str) -> Any:
        return lambda *arguments: getattr(import_module(f"{__package__}.{name}.launch"), function)(*arguments)

    operands, options = "Tensor u, Tensor weight, Tensor? prior", f"bool leaky, bool detach{settings}"
    schema = f"({operands}, Tensor? bias, int passes, {options}) -> (Tensor{', Tensor' * len(saved)})"
    operator = define_operator(f"route_{name}", schema, devices, late("forward"), late("allocate"))
    state = ", ".join(f"Tensor {tensor}" for tensor in saved)
    schema = f"(Tensor grad, {operands}, {state}, {options}, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)"
    derivative = define_operator(f"route_{name}_backward", schema, devices, late("backward"), _backward_shapes)
    torch.library.register_autograd(operator, partial(_differentiate, derivative), setup_context=_save)
    return operator


def _backward_shapes(grad: Tensor, u: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    shapes = (u.shape, weight.shape, (u.shape[1], weight.shape[1]), weight.shape[1:3])
    return tuple(u.new_empty(shape if wanted else (0,)) for shape, wanted in zip(shapes, others[-1], strict=True))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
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


_cpu_routing = _define("cpu", ["cpu"], ["state", "operand", "couplings"], ", bool is_training")
_triton_routing = _define("triton", ["cuda", "cpu"], ["sums", "totals", "log_norms"], ", bool exact")
