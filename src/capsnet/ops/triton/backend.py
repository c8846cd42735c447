"""The kernels as a PyTorch operator, and as a back end of `dynamic_routing`."""

import os
from importlib.util import find_spec

import torch
from torch import Tensor

from capsnet.ops import factored
from capsnet.ops.call import Backend, Call
from capsnet.ops.checks import is_autocasting, is_exporting
from capsnet.ops.derivatives import is_transformed, register_derivatives
from capsnet.ops.triton import selfcheck, tiling

_INSTALLED = find_spec("triton") is not None


def route(call: Call) -> Tensor:
    if is_transformed(*call[:4]):
        return factored.route(call)
    return _run(call, _is_exact(call))


def refusal(call: Call) -> str | None:
    u, (_, parents, parent_dim, child_dim) = call.u, call.weight.shape
    if not (u.is_cuda or (u.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")):
        return f"it needs tensors on an NVIDIA GPU, and these are on {u.device}"
    if not _INSTALLED:
        return "it needs the triton package, which is not installed"
    if u.is_cuda and torch.version.hip is not None:
        return "it needs an NVIDIA GPU, and this is AMD's"
    # The compiler cannot trace this query. `auto` has made it before, or it would not trust the kernels.
    if u.is_cuda and not torch.compiler.is_compiling() and torch.cuda.get_device_capability(u.device) < (8, 0):
        return (
            f"it needs a card of compute capability 8.0 or more, and this is a {torch.cuda.get_device_name(u.device)}"
        )
    if is_exporting():
        return "its kernels cannot be exported"
    if call.dtype == torch.float64:
        return "it computes in float32, and these tensors are float64"
    if not tiling.fits(child_dim, parent_dim):
        return f"it needs (D, E) within one of {tiling.LARGEST}, and they are ({child_dim}, {parent_dim})"
    sizes = [u.numel(), call.weight.numel(), u.shape[1] * parents]
    sizes += [call.iterations * u.shape[0] * u.shape[1], call.iterations * u.shape[0] * parents * parent_dim]
    for size in sizes:
        if size >= 2**31:
            return f"it indexes with 32 bits, and this layer needs a tensor of {size} numbers"
    return None


def preferred(call: Call) -> bool:
    # One pass is one matrix product, which the factored path hands to cuBLAS. The interpreter is for tests.
    return call.iterations > 1 and call.u.is_cuda and is_trusted(call)


def is_trusted(call: Call) -> bool:
    return selfcheck.passes(_run, call, _is_exact(call))


BACKEND = Backend(route, refusal, preferred)


def _is_exact(call: Call) -> bool:
    """TF32 is as precise as float16 and as wide as bfloat16, so it serves a caller who has asked for either."""
    return call.dtype == torch.float32 and not is_autocasting(call.u.device)


def _run(call: Call, exact: bool) -> Tensor:
    return torch.ops.capsnet.triton_routing.default(*call.widened(), exact)[0].to(call.dtype)


def _allocate(
    u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, passes: int, *_: bool
) -> tuple[Tensor, ...]:
    """The parents, then the tensors of `launch.State`."""
    parents = (u.shape[0], *weight.shape[1:3])
    log_norms = (passes - 1 if prior is None else passes, *u.shape[:2])
    return tuple(u.new_empty(shape) for shape in (parents, (passes, *parents), (passes, *parents), log_norms))


def _forward(
    u: Tensor, weight: Tensor, prior: Tensor | None, bias: Tensor | None, passes: int, leaky: bool, detach: bool,
    exact: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    from capsnet.ops.triton import launch

    parents, *state = _allocate(u, weight, prior, bias, passes)
    if len(u):
        with torch.cuda.device_of(u):  # Triton launches on the current card, wherever the tensors are
            launch.forward(Call(u, weight, prior, bias, passes, leaky, detach), exact, parents, launch.State(*state))
    return parents, *state


def _backward(
    grad: Tensor, u: Tensor, weight: Tensor, prior: Tensor | None, sums: Tensor, totals: Tensor, log_norms: Tensor,
    leaky: bool, detach: bool, exact: bool, wanted: list[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    from capsnet.ops.triton import launch

    if not len(u):
        shapes = u.shape, weight.shape, (u.shape[1], weight.shape[1]), weight.shape[1:3]
        return tuple(u.new_zeros(shape if wants else 0) for shape, wants in zip(shapes, wanted, strict=True))
    call = Call(u, weight, prior, None, len(sums), leaky, detach)
    with torch.cuda.device_of(u):
        return tuple(launch.backward(call, exact, grad, launch.State(sums, totals, log_norms), wanted))


_FORWARD, _BACKWARD = "capsnet::triton_routing", "capsnet::triton_routing_backward"
torch.library.define(
    _FORWARD,
    "(Tensor u, Tensor weight, Tensor? prior, Tensor? bias, int passes, bool leaky, bool detach, bool exact)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.define(
    _BACKWARD,
    "(Tensor grad, Tensor u, Tensor weight, Tensor? prior, Tensor sums, Tensor totals, Tensor log_norms, bool leaky,"
    " bool detach, bool exact, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.impl(_FORWARD, ("cuda", "cpu"), _forward)
torch.library.impl(_BACKWARD, ("cuda", "cpu"), _backward)
torch.library.register_fake(_FORWARD, _allocate)
register_derivatives(torch.ops.capsnet.triton_routing.default, torch.ops.capsnet.triton_routing_backward.default)
