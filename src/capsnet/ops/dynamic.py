"""Routing by agreement: the arguments, and the choice of back end."""

from torch import Tensor

from capsnet.errors import CapsnetError, unknown_name
from capsnet.ops import factored, reference
from capsnet.ops.call import Backend, Call
from capsnet.ops.checks import check_iterations, check_operand, check_votes, is_exporting
from capsnet.ops.cpu import routing as cpu
from capsnet.ops.triton import backend as triton

# Fastest first: `auto` takes the first that can serve the call and prefers to.
BACKENDS = {
    "triton": triton.BACKEND,
    "cpu": cpu.BACKEND,
    "factored": Backend(factored.route),
    "reference": Backend(reference.route),
}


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
    """Route children to parents by agreement (Sabour, Frosst and Hinton 2017), and return the parents, (B, J, E).

    Args:
        u: the children, (B, I, D).
        weight: a matrix for each child and parent, (I, J, E, D); (T, J, E, D) if `shared`.
        iterations: the number of weighted sums. 1 means uniform couplings, or the prior's.
        prior: the starting logits, (I, J).
        bias: added to each weighted sum before the squash, (J, E).
        leaky: add a constant zero logit to the softmax, so that a child may go nowhere.
        mask: (B, I), True where a child is present. An absent child contributes nothing, whatever it holds.
        shared: child i uses matrix i % T: children are ordered by position, then type.
        detach_agreement: treat the agreement as a constant, so that gradients flow through the last pass only.
        backend: "auto", "reference", "factored", "cpu" or "triton". One that cannot serve the call raises.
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
    return BACKENDS[choose_backend(call, backend)].route(call)


def choose_backend(call: Call, name: str) -> str:
    """The back end that will serve the call. It depends on shapes, dtypes and devices, never on a timing."""
    if name == "auto":
        if not is_exporting():
            for candidate, backend in BACKENDS.items():
                if backend.refusal(call) is None and backend.preferred(call):
                    return candidate
        return "reference"
    if name not in BACKENDS:
        raise unknown_name("back end", name, ["auto", *BACKENDS])
    if (refusal := BACKENDS[name].refusal(call)) is not None:
        raise CapsnetError(f"The {name!r} back end cannot serve this call: {refusal}. Use backend='auto'.")
    return name
