"""The softmax over parents and the squash, with their gradients."""

from capsnet.ops.cpu.jit import compile_as_written, subroutine
from capsnet.ops.cpu.simd import Pointer, Vector, exp_nonpositive, maximum, splat, sqrt


@subroutine
def softmax(x: Pointer, count: int, leaky: int) -> None:
    """Turn logits into couplings."""
    compile_as_written()
    largest = splat(x, 0) if leaky else x[0]
    for j in range(count):
        largest = maximum(largest, x[j])
    mass = exp_nonpositive(0 - largest) if leaky else splat(x, 0)
    for j in range(count):
        x[j] = exp_nonpositive(x[j] - largest)
        mass += x[j]
    scale = 1 / mass
    for j in range(count):
        x[j] *= scale


@subroutine
def softmax_backward(grad: Pointer, couplings: Pointer, count: int) -> None:
    """Turn the gradient of the couplings into that of the logits."""
    compile_as_written()
    mean = splat(grad, 0)
    for j in range(count):
        mean += couplings[j] * grad[j]
    for j in range(count):
        grad[j] = couplings[j] * (grad[j] - mean)


@subroutine
def _measure(s: Pointer, dim: int) -> tuple[Vector, Vector, Vector]:
    """As in `ops.squash`: a shrink that keeps the squares from overflowing, the shrunk length, and the denominator."""
    compile_as_written()
    largest = splat(s, 1)
    for e in range(dim):
        largest = maximum(maximum(largest, s[e]), 0 - s[e])
    shrink = 1 / largest
    square = splat(s, 1e-36)
    for e in range(dim):
        square += (s[e] * shrink) * (s[e] * shrink)
    return shrink, sqrt(square), shrink * shrink + square


@subroutine
def squash(v: Pointer, s: Pointer, dim: int) -> None:
    compile_as_written()
    shrink, length, denominator = _measure(s, dim)
    scale = length / denominator
    for e in range(dim):
        v[e] = s[e] * shrink * scale


@subroutine
def squash_backward(grad: Pointer, s: Pointer, dim: int) -> None:
    """Turn the gradient of squash(s) into that of s."""
    compile_as_written()
    shrink, length, denominator = _measure(s, dim)
    along = splat(s, 0)
    for e in range(dim):
        along += grad[e] * (s[e] * shrink)
    scale = length / denominator
    radial = along / length * (shrink * shrink - length * length) / (denominator * denominator)
    for e in range(dim):
        grad[e] = shrink * (scale * grad[e] + radial * (s[e] * shrink))
