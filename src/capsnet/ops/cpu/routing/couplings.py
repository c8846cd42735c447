"""One child's couplings, and their gradient."""

from capsnet.ops.cpu.jit import subroutine
from capsnet.ops.cpu.routing.algebra import dot
from capsnet.ops.cpu.simd import Pointer, at, exp_nonpositive, maximum, splat


@subroutine
def couple(
    couplings: Pointer, votes: Pointer, total: Pointer, prior: Pointer, first: bool, leaky: int, parents: int, dim: int
) -> None:
    """couplings = softmax(prior + votes · total) over the parents. The first pass has no total."""
    largest = splat(votes, 0 if leaky else -1e308)
    for j in range(parents):
        logit = splat(votes, prior[j])
        if not first:
            logit += dot(at(votes, j * dim), at(total, j * dim), dim)
        couplings[j] = logit
        largest = maximum(logit, largest)
    mass = exp_nonpositive(0 - largest) if leaky else splat(votes, 0)
    for j in range(parents):
        couplings[j] = exp_nonpositive(couplings[j] - largest)
        mass += couplings[j]
    scale = 1 / mass
    for j in range(parents):
        couplings[j] *= scale


@subroutine
def couple_backward(
    grad_logits: Pointer, couplings: Pointer, votes: Pointer, grad_sums: Pointer, parents: int, dim: int
) -> None:
    """The gradient of the logits, given that of the weighted sums."""
    mean = splat(votes, 0)
    for j in range(parents):
        grad_logits[j] = dot(at(votes, j * dim), at(grad_sums, j * dim), dim)
        mean += couplings[j] * grad_logits[j]
    for j in range(parents):
        grad_logits[j] = couplings[j] * (grad_logits[j] - mean)
