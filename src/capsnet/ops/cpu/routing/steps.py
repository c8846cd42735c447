"""Steps that both directions take. `layer` points to a `records.Layer`."""

from capsnet.ops.cpu.jit import compile_as_written, subroutine
from capsnet.ops.cpu.routing.algebra import NO, ONE, VECTOR, dot_rows, fill, multiply, sum_lanes, transpose
from capsnet.ops.cpu.routing.capsules import softmax
from capsnet.ops.cpu.simd import LANES, Pointer, at, numbers, splat, vectors

SUMS, TOTAL = range(2)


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
def load_children(layer: Pointer, start: int, stop: int) -> None:
    """Put samples along the lanes. Lanes past the last sample get zeros."""
    compile_as_written()
    n = layer[0]
    for block in range(n.blocks):
        used = LANES if n.folded else samples_of(layer, block)[1]
        lanes = at(vectors(n.lanes), block * n.children * n.in_dim)
        if used < LANES:
            fill(at(lanes, start * n.in_dim), (stop - start) * n.in_dim, 0.0)
        run = 1 if n.child_step != n.in_dim else max(1, stop - start)  # adjacent children move as one
        for i in range(start, stop, run):
            source = at(n.u, block * n.block_step + i * n.child_step)
            transpose(numbers(at(lanes, i * n.in_dim)), VECTOR, source, n.lane_step, used, run * n.in_dim)


@subroutine
def vote(layer: Pointer, block: int, i: int, room: Pointer) -> Pointer:
    """Child i's votes, (J, E), worked out in `room` unless they are at hand."""
    compile_as_written()
    n = layer[0]
    child = at(vectors(n.lanes), (block * n.children + i) * n.in_dim)
    if n.voted:
        return child
    size = n.parents * n.out_dim
    matrix = at(n.weight, i % n.types * size * n.in_dim)
    multiply(room, ONE, matrix, n.in_dim, ONE, child, size, n.in_dim, NO)
    return room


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
        softmax(couplings, n.parents, n.leaky)


@subroutine
def join(layer: Pointer, parts: int, block: int, j: int, out: Pointer) -> None:
    """Add up the parts' pieces of one capsule."""
    compile_as_written()
    n = layer[0]
    for e in range(n.out_dim):
        joined = splat(out, 0)
        for part in range(parts):
            joined += vectors(n.pieces)[((part * n.blocks + block) * n.parents + j) * n.out_dim + e]
        out[e] = joined
    if n.folded:
        sum_lanes(out, n.out_dim)
