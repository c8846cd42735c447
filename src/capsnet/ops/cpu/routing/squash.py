"""What happens between sweeps: the parts' sums are joined and squashed. A capsule is `dim` vectors."""

from capsnet.ops.cpu.jit import kernel, share, subroutine
from capsnet.ops.cpu.simd import Pointer, Vector, at, maximum, splat, sqrt, vectors


@subroutine
def _measure(s: Pointer, dim: int) -> tuple[Vector, Vector, Vector]:
    """As in `ops.squash`: a shrink that keeps the squares from overflowing, the shrunk length, and the denominator."""
    largest = splat(s, 1)
    for e in range(dim):
        largest = maximum(maximum(largest, s[e]), 0 - s[e])
    shrink = 1 / largest
    square = splat(s, 1e-36)
    for e in range(dim):
        square += (s[e] * shrink) * (s[e] * shrink)
    return shrink, sqrt(square), shrink * shrink + square


@kernel
def squash_sums(
    part: int,
    parts: int,
    pieces: Pointer,  # (count, blocks, J, E)
    bias: Pointer,  # (J, E) numbers
    sums: Pointer,  # out: (passes, blocks, J, E)
    totals: Pointer,  # out: (passes, blocks, J, E), Σ parents up to each pass, but the last pass's parents alone
    current: int,
    passes: int,
    count: int,
    blocks: int,
    parents: int,
    dim: int,
) -> None:
    size = blocks * parents * dim
    for capsule in range(*share(blocks * parents, part, parts)):
        offset = current * size + capsule * dim
        s, total = at(vectors(sums), offset), at(vectors(totals), offset)
        for e in range(dim):
            s[e] = splat(s, bias[capsule % parents * dim + e])
            for piece in range(count):
                s[e] += vectors(pieces)[piece * size + capsule * dim + e]
        shrink, length, denominator = _measure(s, dim)
        scale = length / denominator
        for e in range(dim):
            total[e] = s[e] * shrink * scale
            if 0 < current < passes - 1:
                total[e] += total[e - size]


@kernel
def squash_backward(
    part: int,
    parts: int,
    pieces: Pointer,  # (count, blocks, J, E), which add up to the gradient of the pass's parents
    sums: Pointer,  # (passes, blocks, J, E)
    grad_sums: Pointer,  # out: (passes, blocks, J, E)
    current: int,
    count: int,
    blocks: int,
    parents: int,
    dim: int,
) -> None:
    size = blocks * parents * dim
    for capsule in range(*share(blocks * parents, part, parts)):
        offset = current * size + capsule * dim
        s, grad = at(vectors(sums), offset), at(vectors(grad_sums), offset)
        shrink, length, denominator = _measure(s, dim)
        along = splat(s, 0)
        for e in range(dim):
            grad[e] = splat(s, 0)
            for piece in range(count):
                grad[e] += vectors(pieces)[piece * size + capsule * dim + e]
            along += grad[e] * (s[e] * shrink)
        scale = length / denominator
        radial = along / length * (shrink * shrink - length * length) / (denominator * denominator)
        for e in range(dim):
            grad[e] = shrink * (scale * grad[e] + radial * (s[e] * shrink))
