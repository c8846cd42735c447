"""The forward kernel. Each pass is two stages: the parts share out the children, and then the parents."""

from capsnet.ops.cpu.jit import compile_as_written, share, staged_kernel, subroutine
from capsnet.ops.cpu.routing.algebra import VECTOR, add_scaled, fill, transpose
from capsnet.ops.cpu.routing.capsules import squash
from capsnet.ops.cpu.routing.steps import SUMS, TOTAL, couple, join, load_children, samples_of, state_of, vote
from capsnet.ops.cpu.simd import Pointer, at, numbers, vectors


@staged_kernel
def route(part: int, parts: int, stage: int, layer: Pointer, forward: Pointer) -> None:
    compile_as_written()
    n = layer[0]
    if stage & 1:
        for capsule in range(*share(n.blocks * n.parents, part, parts)):
            _finish_parent(layer, forward, parts, stage >> 1, capsule // n.parents, capsule % n.parents)
        return
    start, stop = share(n.children, part, parts)
    if stage == 0:
        load_children(layer, start, stop)
    size = n.parents * n.out_dim
    couplings = at(vectors(n.work), part * n.work_size)
    piece = at(vectors(n.pieces), part * n.blocks * size)
    fill(piece, n.blocks * size, 0.0)
    for first in range(start, stop, n.tile):
        for block in range(n.blocks):
            for i in range(first, min(first + n.tile, stop)):
                votes = vote(layer, block, i, at(couplings, n.parents))
                couple(layer, block, i, stage >> 1, votes, couplings)
                add_scaled(at(piece, block * size), couplings, votes, n.parents, n.out_dim)


@subroutine
def _finish_parent(layer: Pointer, forward: Pointer, parts: int, current: int, block: int, j: int) -> None:
    compile_as_written()
    n, f = layer[0], forward[0]
    size, offset = n.parents * n.out_dim, j * n.out_dim
    sums = at(state_of(layer, block, current, SUMS), offset)
    parent = at(sums, size)  # where the total goes
    join(layer, parts, block, j, sums)
    for e in range(n.out_dim if f.has_bias else 0):
        sums[e] += f.bias[offset + e]
    squash(parent, sums, n.out_dim)
    if current == n.passes - 1:
        first, samples = samples_of(layer, block)
        transpose(at(f.result, first * size + offset), size, numbers(parent), VECTOR, n.out_dim, samples)
    elif current > 0:
        for e in range(n.out_dim):
            parent[e] += state_of(layer, block, current - 1, TOTAL)[offset + e]
