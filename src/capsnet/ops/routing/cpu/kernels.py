"""The kernels for stored votes, and the records that `layer`, `forward` and `backward` point to.

Samples lie along the vector lanes. Shapes that start with `blocks` or `parts` count vectors, and the others numbers.
"""

from typing import NamedTuple

from torch import Tensor

from capsnet.ops.jit import algebra
from capsnet.ops.jit.algebra import VECTOR, add_scaled, combine, dot_rows, fill, sum_lanes, transpose
from capsnet.ops.jit.compiler import compile_as_written, subroutine
from capsnet.ops.jit.kernels import partition, staged_kernel
from capsnet.ops.jit.simd import LANES, Pointer, at, numbers, splat, vectors

SUMS, TOTAL = range(2)


class LayerRecord(NamedTuple):
    batch: int
    blocks: int
    children: int
    parents: int
    out_dim: int
    passes: int
    leaky: int
    has_prior: int
    folded: int  # a block is one sample, and its lanes hold LANES children at a time; `children` counts those groups
    block_step: int  # the strides of the votes and of their gradient
    lane_step: int
    child_step: int
    votes: Tensor  # (I, B, J·E)
    prior: Tensor  # (I, J), of vectors if folded
    lanes: Tensor  # (blocks, I, J, E): the votes, with samples along the lanes
    state: Tensor  # (blocks, passes, 2, J, E): a pass's weighted sums, and the total of the parents so far
    partials: Tensor  # (parts, blocks, J, E): each part's share of a sum over the children
    work: Tensor  # (parts, J·E + J)


class ForwardRecord(NamedTuple):
    has_bias: int
    bias: Tensor  # (J, E)
    result: Tensor  # (B, J, E)


class BackwardRecord(NamedTuple):
    earliest: int  # the first pass that has a gradient
    grad: Tensor  # (B, J, E)
    terms: Tensor  # (blocks, passes, 2, J, E): the total that a pass starts from, and the gradient of its sums
    factors: Tensor  # (blocks, I, passes − earliest, 2, J): the gradient of a pass's logits, and its couplings
    grad_votes: Tensor  # (I, B, J·E)


@staged_kernel
def route(part: int, parts: int, stage: int, layer: Pointer, forward: Pointer) -> None:
    """Each pass is two stages: the parts share out the children, and then the parents."""
    compile_as_written()
    n = layer[0]
    if stage & 1:
        for capsule in range(*partition(n.blocks * n.parents, part, parts)):
            _finish_parent(layer, forward, parts, stage >> 1, capsule // n.parents, capsule % n.parents)
        return
    start, stop = partition(n.children, part, parts)
    if stage == 0:
        load_votes(layer, start, stop)
    size = n.parents * n.out_dim
    couplings = at(vectors(n.work), part * (size + n.parents))
    partial = at(vectors(n.partials), part * n.blocks * size)
    fill(partial, n.blocks * size, 0.0)
    for block in range(n.blocks):
        for i in range(start, stop):
            votes = votes_of(layer, block, i)
            couple(layer, block, i, stage >> 1, votes, couplings)
            add_scaled(at(partial, block * size), couplings, votes, n.parents, n.out_dim)


@subroutine
def _finish_parent(layer: Pointer, forward: Pointer, parts: int, current: int, block: int, j: int) -> None:
    compile_as_written()
    n, f = layer[0], forward[0]
    size, offset = n.parents * n.out_dim, j * n.out_dim
    sums = at(state_of(layer, block, current, SUMS), offset)
    parent = at(sums, size)  # where the total goes
    sum_partials(layer, parts, block, j, sums)
    for e in range(n.out_dim if f.has_bias else 0):
        sums[e] += f.bias[offset + e]
    algebra.squash(parent, sums, n.out_dim)
    if current == n.passes - 1:
        first, samples = samples_of(layer, block)
        transpose(at(f.result, first * size + offset), size, numbers(parent), VECTOR, n.out_dim, samples)
    elif current > 0:
        for e in range(n.out_dim):
            parent[e] += state_of(layer, block, current - 1, TOTAL)[offset + e]


@staged_kernel
def route_backward(part: int, parts: int, stage: int, layer: Pointer, backward: Pointer) -> None:
    """Take the passes from the last to the first, in two stages each."""
    compile_as_written()
    n, b = layer[0], backward[0]
    current = n.passes - 1 - (stage >> 1)
    if not stage & 1:
        for capsule in range(*partition(n.blocks * n.parents, part, parts)):
            _start_parent(layer, backward, parts, current, capsule // n.parents, capsule % n.parents)
        return
    start, stop = partition(n.children, part, parts)
    size = n.parents * n.out_dim
    partial = at(vectors(n.partials), part * n.blocks * size)
    if stage == 1:  # a pass's parents are in every later total, so the partial sum adds up over the passes
        load_votes(layer, start, stop)
        fill(partial, n.blocks * size, 0.0)
    for block in range(n.blocks):
        grad_sums = at(vectors(b.terms), ((block * n.passes + current) * 2 + 1) * size)
        for i in range(start, stop):
            votes, grad_logits = votes_of(layer, block, i), _factors_of(layer, backward, block, i, current)
            couplings = at(grad_logits, n.parents)
            couple(layer, block, i, current, votes, couplings)
            if current > 0 or n.has_prior:
                dot_rows(grad_logits, votes, grad_sums, n.parents, n.out_dim)
                algebra.softmax_backward(grad_logits, couplings, n.parents)
            if current > b.earliest:
                add_scaled(at(partial, block * size), grad_logits, votes, n.parents, n.out_dim)
            else:
                _finish_child(layer, backward, at(vectors(n.work), part * (size + n.parents)), block, i)


@subroutine
def _finish_child(layer: Pointer, backward: Pointer, work: Pointer, block: int, i: int) -> None:
    """Write its votes' gradient: Σ couplings · grad_sums + grad_logits · total, over the passes."""
    compile_as_written()
    n, b = layer[0], backward[0]
    size = n.parents * n.out_dim
    terms = at(vectors(b.terms), ((block * n.passes + b.earliest) * 2 + 1) * size)  # the first total has no term
    couplings, later = at(_factors_of(layer, backward, block, i, b.earliest), n.parents), n.passes - 1 - b.earliest
    combine(work, couplings, at(couplings, n.parents), n.parents, terms, size, 2 * later, n.parents, n.out_dim)
    target = at(b.grad_votes, block * n.block_step + i * n.child_step)
    transpose(target, n.lane_step, numbers(work), VECTOR, size, LANES if n.folded else samples_of(layer, block)[1])


@subroutine
def _factors_of(layer: Pointer, backward: Pointer, block: int, i: int, current: int) -> Pointer:
    n, b = layer[0], backward[0]
    slot = (block * n.children + i) * (n.passes - b.earliest) + current - b.earliest
    return at(vectors(b.factors), slot * 2 * n.parents)


@subroutine
def _start_parent(layer: Pointer, backward: Pointer, parts: int, current: int, block: int, j: int) -> None:
    """Set out one parent's two terms for the current pass."""
    compile_as_written()
    n, b = layer[0], backward[0]
    size, offset = n.parents * n.out_dim, j * n.out_dim
    total = at(vectors(b.terms), (block * n.passes + current) * 2 * size + offset)
    for e in range(n.out_dim if current > 0 else 0):
        total[e] = state_of(layer, block, current - 1, TOTAL)[offset + e]
    grad = at(total, size)
    if current == n.passes - 1:
        fill(grad, n.out_dim, 0.0)
        first, samples = samples_of(layer, block)
        transpose(numbers(grad), VECTOR, at(b.grad, first * size + offset), size, samples, n.out_dim)
        if n.folded:
            sum_lanes(grad, n.out_dim)
    else:
        sum_partials(layer, parts, block, j, grad)
    algebra.squash_backward(grad, at(state_of(layer, block, current, SUMS), offset), n.out_dim)


@subroutine
def state_of(layer: Pointer, block: int, current: int, kind: int) -> Pointer:
    n = layer[0]
    return at(vectors(n.state), ((block * n.passes + current) * 2 + kind) * n.parents * n.out_dim)


@subroutine
def samples_of(layer: Pointer, block: int) -> tuple[int, int]:
    """A block's first sample, and how many it holds."""
    n = layer[0]
    return (block, 1) if n.folded else (block * LANES, min(LANES, n.batch - block * LANES))


@subroutine
def load_votes(layer: Pointer, start: int, stop: int) -> None:
    """Put samples along the lanes. Lanes past the last sample get zeros."""
    compile_as_written()
    n = layer[0]
    size = n.parents * n.out_dim
    for block in range(n.blocks):
        used = LANES if n.folded else samples_of(layer, block)[1]
        if used < LANES:
            fill(votes_of(layer, block, start), (stop - start) * size, 0.0)
        for i in range(start, stop):
            source = at(n.votes, block * n.block_step + i * n.child_step)
            transpose(numbers(votes_of(layer, block, i)), VECTOR, source, n.lane_step, used, size)


@subroutine
def votes_of(layer: Pointer, block: int, i: int) -> Pointer:
    n = layer[0]
    return at(vectors(n.lanes), (block * n.children + i) * n.parents * n.out_dim)


@subroutine
def couple(layer: Pointer, block: int, i: int, current: int, votes: Pointer, couplings: Pointer) -> None:
    """Child i's couplings in the current pass: the softmax of prior + votes · the total of the passes before."""
    compile_as_written()
    n = layer[0]
    if current > 0:
        dot_rows(couplings, votes, state_of(layer, block, current - 1, TOTAL), n.parents, n.out_dim)
    else:
        fill(couplings, n.parents, 0.0 if n.has_prior else 1 / (n.parents + n.leaky))
    for j in range(n.parents if n.has_prior else 0):
        k = i * n.parents + j
        couplings[j] += vectors(n.prior)[k] if n.folded else splat(couplings, n.prior[k])
    if n.has_prior or current > 0:
        algebra.softmax(couplings, n.parents, n.leaky)


@subroutine
def sum_partials(layer: Pointer, parts: int, block: int, j: int, out: Pointer) -> None:
    """Add up the parts' partial sums of one capsule."""
    compile_as_written()
    n = layer[0]
    for e in range(n.out_dim):
        joined = splat(out, 0)
        for part in range(parts):
            joined += vectors(n.partials)[((part * n.blocks + block) * n.parents + j) * n.out_dim + e]
        out[e] = joined
    if n.folded:
        sum_lanes(out, n.out_dim)
