"""The forward and the backward kernel, and the records that `layer` and `backward` point to."""

from typing import NamedTuple

from torch import Tensor

from capsnet.ops.jit import algebra
from capsnet.ops.jit.algebra import NO, ONE, VECTOR, add_scaled, combine, dot_rows, fill, multiply, transpose
from capsnet.ops.jit.compiler import compile_as_written, subroutine
from capsnet.ops.jit.kernels import Indices, partition, staged_kernel
from capsnet.ops.jit.simd import LANES, Pointer, at, load, numbers, reduce_add, splat, store, vectors


class LayerRecord(NamedTuple):
    positions: int
    blocks: int
    taps: int
    run: int
    child_dim: int
    parents: int
    parent_dim: int
    chunks: int  # vectors that hold J·E numbers
    passes: int
    leaky: int
    has_weight: int
    work_size: int
    starts: Indices
    offsets: Indices
    source: Tensor
    weight: Tensor
    bias: Tensor
    result: Tensor  # (N, J, E): the parents or, in the backward pass, their gradient
    # The rest hold vectors, and each part has its own, `work_size` apart.
    votes: Tensor  # (K, J, E)
    factors: Tensor  # (J,) uniform couplings; then (K, passes − 1, 2, J): the gradient of the logits, and couplings
    sums: Tensor  # (passes, J, E)
    terms: Tensor  # (passes, 2, J, E): the gradient of a pass's sums, and the total of the parents up to that pass
    rows: Tensor  # one tap's children, with a row of numbers for each position
    lanes: Tensor  # the same, with positions along the lanes
    grad_votes: Tensor  # one child's, with positions along the lanes; then (chunks, positions), with J·E along them


class BackwardRecord(NamedTuple):
    span: int  # of each part's copy of the source's gradient. 0 if positions share no child, and parts one gradient
    grad_source: Tensor
    grad_weight: Tensor  # (parts, K, D, chunks), of vectors
    grad_bias: Tensor  # (parts, J, E)


@staged_kernel
def route(part: int, parts: int, stage: int, layer: Pointer) -> None:
    compile_as_written()
    n = layer[0]
    own, size = part * n.work_size, n.parents * n.parent_dim
    for block in range(*partition(n.blocks, part, parts)):
        first, used = block * LANES, min(LANES, n.positions - block * LANES)
        _route_block(layer, own, first, used)
        parents = at(vectors(n.terms), own + (2 * n.passes - 1) * size)
        transpose(at(n.result, first * size), size, numbers(parents), VECTOR, size, used)


@staged_kernel
def route_backward(part: int, parts: int, stage: int, layer: Pointer, backward: Pointer) -> None:
    compile_as_written()
    n, b = layer[0], backward[0]
    own, size = part * n.work_size, n.parents * n.parent_dim
    start, stop = partition(n.blocks, part, parts)
    grad_source = at(b.grad_source, part * b.span - n.starts[start * LANES] if b.span else 0)
    grad_weight = at(vectors(b.grad_weight), part * n.taps * n.run * n.child_dim * n.chunks * n.has_weight)
    for block in range(start, stop):
        first, used = block * LANES, min(LANES, n.positions - block * LANES)
        _route_block(layer, own, first, used)
        _passes_backward(layer, own, first, used, at(b.grad_bias, part * size))
        for tap in range(n.taps):
            _tap_backward(layer, own, first, used, tap, grad_source, grad_weight)


@subroutine
def _route_block(layer: Pointer, own: int, first: int, used: int) -> None:
    """Leave the block's votes, couplings, sums and totals in the buffers. The last total is the last parents alone."""
    compile_as_written()
    n = layer[0]
    size, width = n.parents * n.parent_dim, n.run * n.child_dim
    votes, uniform, lanes = at(vectors(n.votes), own), at(vectors(n.factors), own), at(vectors(n.lanes), own)
    fill(uniform, n.parents, 1 / (n.parents + n.leaky))
    for current in range(n.passes):
        sums, total = at(vectors(n.sums), own + current * size), at(vectors(n.terms), own + (2 * current + 1) * size)
        earlier = at(total, -2 * size)
        for e in range(size):
            sums[e] = splat(sums, n.bias[e])
        for k in range(n.taps * n.run):
            vote, couplings = at(votes, k * size), uniform
            if current > 0:
                couplings = at(_factors_of(layer, own, k, current), n.parents)
                dot_rows(couplings, vote, earlier, n.parents, n.parent_dim)
                algebra.softmax(couplings, n.parents, n.leaky)
            elif k % n.run == 0:
                rows = _read_rows(layer, own, first, used, k // n.run)
                transpose(numbers(lanes if n.has_weight else vote), VECTOR, rows, width, VECTOR, width)
            if current == 0 and n.has_weight:
                matrix, child = at(n.weight, k * size * n.child_dim), at(lanes, k % n.run * n.child_dim)
                multiply(vote, ONE, matrix, n.child_dim, ONE, child, size, n.child_dim, NO)
            add_scaled(sums, couplings, vote, n.parents, n.parent_dim)
        for j in range(0, size, n.parent_dim):
            algebra.squash(at(total, j), at(sums, j), n.parent_dim)
        for e in range(size if 0 < current < n.passes - 1 else 0):
            total[e] += earlier[e]


@subroutine
def _passes_backward(layer: Pointer, own: int, first: int, used: int, grad_bias: Pointer) -> None:
    """From the last pass to the first, add the gradients of the sums and of the logits to the buffers."""
    compile_as_written()
    n = layer[0]
    size = n.parents * n.parent_dim
    grad_total = at(vectors(n.terms), own + (2 * n.passes - 1) * size)  # the last parents are no longer needed
    fill(grad_total, size, 0.0)
    transpose(numbers(grad_total), VECTOR, at(n.result, first * size), size, used, size)
    for current in range(n.passes - 1, -1, -1):
        sums, grad_sums = at(vectors(n.sums), own + current * size), at(vectors(n.terms), own + 2 * current * size)
        for e in range(size):
            grad_sums[e] = grad_total[e]
        if current == n.passes - 1:  # an earlier pass's parents are in every later total, so its gradient adds up
            fill(grad_total, size, 0.0)
        for j in range(0, size, n.parent_dim):
            algebra.squash_backward(at(grad_sums, j), at(sums, j), n.parent_dim)
        for e in range(size):
            grad_bias[e] += reduce_add(grad_sums[e])
        for k in range(n.taps * n.run if current > 0 else 0):
            vote, grad_logits = at(vectors(n.votes), own + k * size), _factors_of(layer, own, k, current)
            dot_rows(grad_logits, vote, grad_sums, n.parents, n.parent_dim)
            algebra.softmax_backward(grad_logits, at(grad_logits, n.parents), n.parents)
            add_scaled(grad_total, grad_logits, vote, n.parents, n.parent_dim)


@subroutine
def _tap_backward(
    layer: Pointer, own: int, first: int, used: int, tap: int, grad_source: Pointer, grad_weight: Pointer
) -> None:
    """A vote's gradient is Σ couplings · grad_sums + grad_logits · total over the passes."""
    compile_as_written()
    n = layer[0]
    size, width, dim = n.parents * n.parent_dim, n.run * n.child_dim, n.child_dim
    uniform, terms, lanes = at(vectors(n.factors), own), at(vectors(n.terms), own), at(vectors(n.lanes), own)
    rows, grad_votes = at(n.rows, own * LANES), at(vectors(n.grad_votes), own)
    turned = at(grad_votes, n.chunks * LANES)
    if n.has_weight:
        _read_rows(layer, own, first, used, tap)
        fill(at(grad_votes, size), n.chunks * LANES - size, 0.0)
    for index in range(n.run):
        k, grad_child = tap * n.run + index, at(lanes, index * dim)
        out, factors = grad_votes if n.has_weight else grad_child, _factors_of(layer, own, k, ONE)
        combine(out, uniform, factors, n.parents, terms, size, 2 * (n.passes - 1), n.parents, n.parent_dim)
        if n.has_weight:
            multiply(grad_child, ONE, at(n.weight, k * size * dim), ONE, dim, grad_votes, dim, size, NO)
            for chunk in range(n.chunks):
                transpose(numbers(turned), VECTOR, numbers(at(grad_votes, chunk * LANES)), VECTOR, VECTOR, VECTOR)
                column = at(grad_weight, k * dim * n.chunks + chunk)
                multiply(column, n.chunks, at(rows, index * dim), ONE, width, turned, dim, used, not NO)
    transpose(rows, width, numbers(lanes), VECTOR, width, VECTOR)
    for lane in range(used):
        _move(at(grad_source, n.starts[first + lane] + n.offsets[tap]), at(rows, lane * width), width, n.has_weight)


@subroutine
def _factors_of(layer: Pointer, own: int, k: int, current: int) -> Pointer:
    n = layer[0]
    return at(vectors(n.factors), own + (1 + 2 * (k * (n.passes - 1) + current - 1)) * n.parents)


@subroutine
def _read_rows(layer: Pointer, own: int, first: int, used: int, tap: int) -> Pointer:
    """One tap's children for each position of the block. Lanes past the last position repeat it."""
    compile_as_written()
    n = layer[0]
    rows, width = at(n.rows, own * LANES), n.run * n.child_dim
    for lane in range(LANES):
        start = n.starts[first + min(lane, used - 1)] + n.offsets[tap]
        _move(at(rows, lane * width), at(n.source, start), width, ONE - ONE)
    return rows


@subroutine
def _move(target: Pointer, source: Pointer, count: int, add: int) -> None:
    compile_as_written()
    whole = count - count % LANES
    for index in range(0, whole, LANES):
        store(target, index, load(target, index) + load(source, index) if add else load(source, index))
    for index in range(whole, count):
        target[index] = target[index] + source[index] if add else source[index]
