"""The backward kernel. It takes the passes from the last to the first, in two stages each."""

from capsnet.ops.cpu.jit import compile_as_written, share, staged_kernel, subroutine
from capsnet.ops.cpu.routing.algebra import VECTOR, add_scaled, dot_rows, fill, sum_lanes, transpose
from capsnet.ops.cpu.routing.capsules import softmax_backward, squash_backward
from capsnet.ops.cpu.routing.gradients import factors_of, finish_children
from capsnet.ops.cpu.routing.steps import SUMS, TOTAL, couple, join, load_children, samples_of, state_of, vote
from capsnet.ops.cpu.simd import Pointer, at, numbers, vectors


@staged_kernel
def route_backward(part: int, parts: int, stage: int, layer: Pointer, backward: Pointer) -> None:
    compile_as_written()
    n, b = layer[0], backward[0]
    current = n.passes - 1 - (stage >> 1)
    if not stage & 1:
        for capsule in range(*share(n.blocks * n.parents, part, parts)):
            _start_parent(layer, backward, parts, current, capsule // n.parents, capsule % n.parents)
        return
    start, stop = share(n.children, part, parts)
    size = n.parents * n.out_dim
    piece = at(vectors(n.pieces), part * n.blocks * size)
    if stage == 1:  # a pass's parents are in every later total, so the piece adds up over the passes
        load_children(layer, start, stop)
        fill(piece, n.blocks * size, 0.0)
    work = at(vectors(n.work), part * n.work_size)
    for first in range(start, stop, n.tile):
        last = min(first + n.tile, stop)
        for block in range(n.blocks if current >= b.earliest else 0):
            grad_sums = at(vectors(b.terms), ((block * n.passes + current) * 2 + 1) * size)
            for i in range(first, last):
                votes = vote(layer, block, i, work)
                grad_logits = factors_of(layer, backward, block, i, current)
                couplings = at(grad_logits, n.parents)
                couple(layer, block, i, current, votes, couplings)
                dot_rows(grad_logits, votes, grad_sums, n.parents, n.out_dim)
                softmax_backward(grad_logits, couplings, n.parents)
                add_scaled(at(piece, block * size), grad_logits, votes, n.parents, n.out_dim)
        if current == 0 or b.detach:
            finish_children(layer, backward, part, first, last)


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
        join(layer, parts, block, j, grad)
    squash_backward(grad, at(state_of(layer, block, current, SUMS), offset), n.out_dim)
