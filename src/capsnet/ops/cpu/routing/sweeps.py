"""The sweeps over the children. Each part takes a range of them.

Shapes count vectors, except those of the weight and the prior, which all samples share. A part takes `tile` children
at a time through every block of samples, so that their matrices are read from memory once. If `stored`, the first pass
leaves the votes in `all_votes` for all later sweeps. Child i's prior starts at i · `prior_step`.
"""

from capsnet.ops.cpu.jit import kernel, share, subroutine
from capsnet.ops.cpu.routing.algebra import add_scaled, clear, multiply
from capsnet.ops.cpu.routing.couplings import couple, couple_backward
from capsnet.ops.cpu.simd import LANES, Pointer, at, load, numbers, store, vectors


@kernel
def sweep(
    part: int,
    parts: int,
    u: Pointer,  # (blocks, I, D)
    weight: Pointer,  # (T, J, E, D)
    prior: Pointer,
    totals: Pointer,  # (passes, blocks, J, E)
    all_votes: Pointer,  # (blocks, I, J, E)
    work: Pointer,  # (parts, work_size)
    blocks: int,
    children: int,
    types: int,
    parents: int,
    out_dim: int,
    in_dim: int,
    prior_step: int,
    leaky: int,
    stored: int,
    tile: int,
    work_size: int,
    current: int,
    backward: int,
    grad_sums: Pointer,  # (passes, blocks, J, E)
    pieces: Pointer,  # (parts, blocks, J, E)
) -> None:
    """Add to this part's piece the votes weighted by the couplings, or if `backward` by the logits' gradient.

    The first makes the pass's weighted sums, and the second the gradient of the total that the pass started from.
    """
    size = parents * out_dim
    couplings = at(vectors(work), part * work_size)
    grad_logits, own_votes = at(couplings, parents), at(couplings, 2 * parents)
    piece = at(vectors(pieces), part * blocks * size)
    if not backward:
        clear(piece, blocks * size)
    start, stop = share(children, part, parts)
    for first in range(start, stop, tile):
        for block in range(blocks):
            total = at(vectors(totals), ((current - 1) * blocks + block) * size)
            grad = at(vectors(grad_sums), (current * blocks + block) * size)
            for i in range(first, min(first + tile, stop)):
                votes = at(vectors(all_votes), (block * children + i) * size) if stored else own_votes
                if not stored or current == 0:
                    child = at(vectors(u), (block * children + i) * in_dim)
                    multiply(votes, at(weight, i % types * size * in_dim), in_dim, 1, child, size, in_dim, False)
                couple(couplings, votes, total, at(prior, i * prior_step), current == 0, leaky, parents, out_dim)
                if backward:
                    couple_backward(grad_logits, couplings, votes, grad, parents, out_dim)
                add_scaled(at(piece, block * size), grad_logits if backward else couplings, votes, parents, out_dim)


@kernel
def gradient_sweep(
    part: int,
    parts: int,
    u: Pointer,
    weight: Pointer,
    prior: Pointer,
    totals: Pointer,
    all_votes: Pointer,
    work: Pointer,
    blocks: int,
    children: int,
    types: int,
    parents: int,
    out_dim: int,
    in_dim: int,
    prior_step: int,
    leaky: int,
    stored: int,
    tile: int,
    work_size: int,
    batch: int,
    passes: int,
    detach: int,
    grad_sums: Pointer,
    grad_u: Pointer,  # out: (blocks, I, D)
    grad_weight: Pointer,  # out: (I, J, E, D); if shared, (parts, T, J, E, D), which is added to
    grad_prior: Pointer,  # (I, J), which is added to
    wants_u: int,
    wants_weight: int,
    wants_prior: int,
) -> None:
    """Gather the gradient of each child's votes from every pass, and hand it on to the child and its matrices."""
    size, chunks = parents * out_dim, -(-in_dim // LANES)
    couplings = at(vectors(work), part * work_size)
    grad_logits, own_votes = at(couplings, parents), at(couplings, 2 * parents)
    grad_votes = at(own_votes, size)
    rows = at(grad_votes, size)  # (LANES,)
    grad_matrices = at(rows, LANES)  # (tile, chunks, J, E), with D along the lanes
    start, stop = share(children, part, parts)
    for first in range(start, stop, tile):
        last = min(first + tile, stop)
        for block in range(blocks):
            samples = min(LANES, batch - block * LANES)
            for i in range(first, last):
                matrix = at(weight, i % types * size * in_dim)
                child = at(vectors(u), (block * children + i) * in_dim)
                votes = at(vectors(all_votes), (block * children + i) * size) if stored else own_votes
                if not stored:
                    multiply(votes, matrix, in_dim, 1, child, size, in_dim, False)
                clear(grad_votes, size)
                for current in range(passes - 1 if detach else 0, passes):
                    total = at(vectors(totals), ((current - 1) * blocks + block) * size)
                    grad = at(vectors(grad_sums), (current * blocks + block) * size)
                    agrees = current > 0 and not detach
                    couple(couplings, votes, total, at(prior, i * prior_step), current == 0, leaky, parents, out_dim)
                    add_scaled(grad_votes, couplings, grad, parents, out_dim)
                    if agrees or wants_prior:
                        couple_backward(grad_logits, couplings, votes, grad, parents, out_dim)
                    if agrees:
                        add_scaled(grad_votes, grad_logits, total, parents, out_dim)
                    if wants_prior:
                        _add_samples(at(grad_prior, i * parents), numbers(grad_logits), parents, samples)
                if wants_u:
                    grad_child = at(vectors(grad_u), (block * children + i) * in_dim)
                    multiply(grad_child, matrix, 1, in_dim, grad_votes, in_dim, size, False)
                for chunk in range(chunks if wants_weight else 0):
                    _transpose(numbers(rows), numbers(at(child, chunk * LANES)), min(LANES, in_dim - chunk * LANES))
                    out = at(grad_matrices, ((i - first) * chunks + chunk) * size)
                    multiply(out, numbers(grad_votes), LANES, 1, rows, size, samples, block > 0)
        for i in range(first, last if wants_weight else first):
            shared = types < children
            target = at(grad_weight, (part * types + i % types if shared else i) * size * in_dim)
            _deliver(target, at(grad_matrices, (i - first) * chunks * size), size, in_dim, shared)


@subroutine
def _add_samples(out: Pointer, lanes: Pointer, count: int, samples: int) -> None:
    for k in range(count):
        for lane in range(samples):
            out[k] += lanes[k * LANES + lane]


@subroutine
def _transpose(out: Pointer, square: Pointer, rows: int) -> None:
    """Transpose LANES × LANES numbers, of which only the first rows exist."""
    for row in range(LANES):
        for lane in range(LANES):
            out[lane * LANES + row] = square[row * LANES + lane] if row < rows else 0


@subroutine
def _deliver(matrix: Pointer, chunked: Pointer, rows: int, columns: int, add: bool) -> None:
    """Copy or add vectors (chunks, rows) to a matrix of numbers (rows, columns)."""
    whole = columns // LANES
    for row in range(rows):
        target = at(matrix, row * columns)
        for chunk in range(whole):
            vector = chunked[chunk * rows + row]
            store(target, chunk * LANES, vector + load(target, chunk * LANES) if add else vector)
        rest = numbers(at(chunked, whole * rows + row))
        for column in range(whole * LANES, columns):
            target[column] = rest[column % LANES] + target[column] if add else rest[column % LANES]
