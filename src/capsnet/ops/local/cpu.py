"""Fused local routing for the CPU. A kernel is written for each size of capsule and number of parents.

Positions lie along the vector lanes. The votes of one block of WIDTH positions are worked out once, and stay in the
cache for all the iterations. A window has many children, so its sums are kept for the backward pass, which then finds
all the couplings while it makes the votes. Without a weight nothing is kept, and each block is routed again.

An iteration's logits are prior + vote · total, where the total is the sum of the earlier iterations' parents. So a
vote's gradient is Σ grad_logits · total + couplings · grad_sums over the iterations, and the work buffer holds these
as `factors` (iterations, 2, K, J) and `terms` (iterations, 2, J, E).
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from capsnet.ops.jit import products
from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Array, Code, Index, Kernel, Value, Variable, dot, transposed_square
from capsnet.ops.jit.products import WIDTH, Sizes
from capsnet.ops.jit.runtime import GAP, parts_for, recycled, scratch
from capsnet.ops.local.reference import Call
from capsnet.ops.squash import emit_squash

_GRAIN = 2**14  # vectors of votes that are worth waking a thread for
_TILE = 384  # vectors of votes in use at a time, which a first-level cache holds
_GROUP = 8  # blocks that share a pass over the matrices' gradients, which crowds the votes out of the cache


class _Variant(NamedTuple):
    """All that a kernel is compiled for."""

    sizes: Sizes  # of a matrix. Without a weight, its columns are all of a child's votes
    parents: int
    run: int
    has_weight: bool
    has_prior: bool
    leaky: bool
    folded: bool

    @property
    def group(self) -> int:
        return _GROUP if self.has_weight else 1

    def buffers(self, children: Any, iterations: Any) -> dict[str, Any]:
        """How many vectors each part of the work buffer holds, for numbers or for a kernel's values."""
        size = self.parents * self.sizes.rows
        return {
            "tap": self.run * self.sizes.columns,
            "grad tap": self.run * self.sizes.columns,
            "transposed": products.transposed_size(self.sizes) // WIDTH,
            "grad vote": self.sizes.rows,
            "parents": size,
            "grad total": size,
            "sums": iterations * size,
            "terms": self.group * (2 * iterations + 1) * size,
            "factors": self.group * 2 * iterations * children * self.parents,
            "votes": children * size,
        }


def forward(call: Call) -> tuple[Tensor, ...]:
    """The parents and, with a weight, each block's sums."""
    count = len(call.starts) // WIDTH if call.folded else len(call.starts)
    parents = recycled((count, *call.bias.shape), call.source.dtype)
    shape = -(-count // WIDTH), call.iterations, call.bias.numel(), WIDTH
    kept = [] if call.weight is None else [recycled(shape, call.source.dtype)]
    _run(call, _parts(call), [parents, *kept])
    return parents, *kept


def backward(call: Call, grad: Tensor, *kept: Tensor) -> tuple[Any, ...]:
    """The gradients of the source, the weight, the bias and the prior."""
    source, weight, bias, starts, offsets = call[:5]
    parts, sizes, given = _parts(call), _variant(call).sizes, [x.contiguous() for x in (grad, *kept)]
    by_lane = source.new_zeros(parts, *bias.shape, WIDTH)
    grad_prior = source.new_zeros(parts, *(() if call.prior is None else call.prior.shape))
    if weight is None:
        grad_source, grad_weight = recycled(source.shape, source.dtype), None
        _run(call, parts, given, by_lane, grad_prior, grad_source)
    else:
        # Windows overlap, so each part adds into its own copy of the span of the source that it reads.
        edges = [min(-(-len(starts) // WIDTH) * part // parts * WIDTH, len(starts)) for part in range(parts + 1)]
        reach = int(offsets[-1]) + call.run * call.child_dim
        spans = [(int(starts[first]), int(starts[stop - 1]) + reach) for first, stop in pairwise(edges)]
        by_span = recycled((parts, max(stop - first for first, stop in spans)), source.dtype).zero_()
        by_part = source.new_empty(parts, *weight.shape)
        sums = scratch("local matrices", (parts, *weight.shape[:2], sizes.pair_size), source.dtype).zero_()
        _run(call, parts, given, by_lane, grad_prior, by_span, by_span.shape[1], sums, by_part)
        grad_source, grad_weight = recycled(source.shape, source.dtype).zero_(), by_part.sum(0)
        for own, (first, stop) in zip(by_span, spans, strict=True):
            grad_source[first:stop] += own[: stop - first]
    grad_bias = by_lane[..., 0].sum(0) if call.folded else by_lane.sum((0, 3))
    return grad_source, grad_weight, grad_bias, grad_prior.sum(0)


def _variant(call: Call) -> _Variant:
    sizes = Sizes(call.source.dtype, call.bias.shape[1], call.child_dim, 1, False)
    flags = call.weight is not None, call.prior is not None, bool(call.leaky), call.folded
    return _Variant(sizes, call.bias.shape[0], call.run, *flags)


def _parts(call: Call) -> int:
    blocks = -(-len(call.starts) // WIDTH)
    return min(blocks, parts_for(blocks * len(call.offsets) * call.run * call.bias.numel(), _GRAIN))


def _run(call: Call, parts: int, results: list[Tensor], *gradients: Tensor | int) -> None:
    variant, children = _variant(call), len(call.offsets) * call.run
    size = sum(variant.buffers(children, call.iterations).values()) + GAP // WIDTH
    work = scratch("local routing", (parts, size, WIDTH), call.source.dtype)
    earliest = call.iterations - 1 if call.detach_agreement else 0
    tensors = [0 if x is None else x for x in (*call[:5], call.prior, *results)]
    counts = len(call.starts), children, call.iterations, earliest, size
    _kernel(variant, backward=bool(gradients))(parts, *counts, work, *tensors, *gradients)


@cache
def _kernel(variant: _Variant, backward: bool) -> Kernel:
    writer = _Writer(variant)
    if backward:
        writer.write_backward()
    else:
        writer.write_forward()
    return writer.code.compile()


class _Writer:
    """k counts a position's children, j the parents and r the iterations. `first` is the block's first position."""

    def __init__(self, variant: _Variant) -> None:
        self.variant, self.sizes, self.parents = variant, variant.sizes, variant.parents
        self.dim, self.size = variant.sizes.rows, variant.parents * variant.sizes.rows
        self.code = code = Code(variant.sizes.dtype, WIDTH)
        self.positions, self.children, self.iterations, self.earliest, pitch = (code.integer() for _ in range(5))
        place, self.work = code.array(WIDTH).at(code.part * pitch), {}
        for name, length in variant.buffers(self.children, self.iterations).items():
            self.work[name], place = place, place.at(length)
        self.source, self.weight, self.bias = (code.array() for _ in range(3))
        self.starts, self.offsets = code.table(), code.table()
        self.prior, self.result = code.array(WIDTH), code.array()
        self.kept = code.array(WIDTH) if variant.has_weight else None
        self.share = code.share((self.positions + (WIDTH - 1)) // WIDTH)

    def write_forward(self) -> None:
        for block in self.code.loop(*self.share):
            self._enter(block, block)
            self._route()
            self._scatter(self.work["parents"], self._result_row, self.size, add=False)

    def write_backward(self) -> None:
        code, pairs = self.code, self.children * self.parents
        self.grad_bias = code.array(WIDTH).at(code.part * self.size)
        self.grad_prior = code.array(WIDTH).at(code.part * pairs)
        self.grad_source = code.array()
        if self.variant.has_weight:
            span_start = self.starts[self.share[0] * WIDTH]
            self.grad_source = self.grad_source.at(code.part * code.integer() - span_start)
            self.matrix_sums = code.array().at(code.part * pairs * self.sizes.pair_size)
        for leader in code.loop(*self.share, self.variant.group):
            end = (leader + self.variant.group).at_most(self.share[1])
            for block in code.loop(leader, end):
                self._enter(block, leader)
                self._route_backward()
            for tap in code.loop(0, self.children, self.variant.run):
                for block in code.loop(leader, end):
                    self._enter(block, leader)
                    self._tap_backward(tap)
        if self.variant.has_weight:
            grad_weight = code.array().at(code.part * pairs * (self.dim * self.sizes.columns))
            for pair in code.loop(0, pairs):
                sums = self.matrix_sums.at(pair * self.sizes.pair_size)
                products.finish_matrix_gradient(self.sizes, sums, self._matrix(grad_weight, pair))

    def _enter(self, block: Value, leader: Value) -> None:
        self.first, self.in_group = block * WIDTH, block - leader
        self.sums = self.kept.at(block * self.iterations * self.size) if self.kept else self.work["sums"]

    def _route_backward(self) -> None:
        """Fills in the block's factors and terms."""
        if self.variant.has_weight:
            self._restore()
        else:
            self._route()
        self._gather(self._result_row, self.work["parents"], self.size)
        for e in self.code.loop(0, self.size):
            self.work["grad total"][e] = self.code.constant(0)
        for done in self.code.loop(0, self.iterations - self.earliest):
            self._iteration_backward(self.iterations - 1 - done, done)

    def _route(self) -> None:
        """Fills the work buffer with the block's votes, couplings and parents."""
        self._iterate(self.first.like(0), is_first=True)
        for r in self.code.loop(1, self.iterations):
            self._iterate(r, is_first=False)

    def _restore(self) -> None:
        """The totals, from the kept sums, and the first couplings."""
        for k in self.code.loop(0, self.children):
            self._couple(self._factors(k.like(1), k), k, is_first=True)
        for r in self.code.loop(0, self.iterations):
            sums, total = self.sums.at(r * self.size), self._terms(2 * r)
            for start in self.code.loop(0, self.size, self.dim):
                places = [start + e for e in range(self.dim)]
                for place, parent in zip(places, *emit_squash([sums[place] for place in places]), strict=True):
                    total[place + 2 * self.size] = total[place].where(r > 0, 0) + parent

    def _restore_couplings(self, tile: tuple[Value, Value]) -> None:
        for k in self.code.loop(*tile):
            self._vote(k)
        for r in self.code.loop(1, self.iterations):
            self._agreements(tile, self._terms(2 * r), 2 * r + 1)
            for k in self.code.loop(*tile):
                self._couple(self._factors(2 * r + 1, k), k, is_first=False)

    def _iterate(self, r: Value, is_first: bool) -> None:
        code, sums, total = self.code, self.sums.at(r * self.size), self._terms(2 * r)
        for e in code.loop(0, self.size):
            sums[e] = code.constant(0)
        for tile in self._tiles():
            if not is_first:
                self._agreements(tile, total, 2 * r + 1)
            for k in code.loop(*tile):
                if is_first:
                    self._vote(k)
                self._couple(self._factors(2 * r + 1, k), k, is_first)
            self._add_votes(tile, 2 * r + 1, sums)
        for start in code.loop(0, self.size, self.dim):
            places = [start + e for e in range(self.dim)]
            values = [self._joined(sums[place]) + self.bias.repeated(place) for place in places]
            for place, value, parent in zip(places, values, *emit_squash(values), strict=True):
                sums[place], self.work["parents"][place] = value, parent
                total[place + 2 * self.size] = parent if is_first else total[place] + parent

    def _vote(self, k: Value) -> None:
        code, run, votes = self.code, self.variant.run, self.work["votes"].at(k * self.size)
        for _ in code.only_if(k % run < 1):
            target = self.work["tap"] if self.variant.has_weight else votes
            self._gather(self._rows(self.source, k), target, run * self.sizes.columns)
        if self.variant.has_weight:
            child = products.held(self.sizes, self.work["tap"].at(k % run * self.sizes.columns))
            for j in code.loop(0, self.parents):
                matrix, done = self._matrix(self.weight, k * self.parents + j), 0
                while done < self.dim:
                    for component in products.votes_from(code, self.sizes, matrix, child, done):
                        votes[j * self.dim + done] = component
                        done += 1

    def _couple(self, couplings: Array, k: Value, is_first: bool) -> None:
        """Replace a child's agreements by its couplings."""
        code, leaky = self.code, self.variant.leaky
        if is_first and not self.variant.has_prior:
            for j in code.loop(0, self.parents):
                couplings[j] = code.constant(1 / (self.parents + leaky))
            return
        peak = Variable(code.constant(0 if leaky else -math.inf))
        for j in code.loop(0, self.parents):
            if self.variant.has_prior:
                prior = self.prior[k * self.parents + j]
                couplings[j] = prior if is_first else couplings[j] + prior
            peak.value = peak.value.at_least(couplings[j])
        mass = Variable((0 - peak.value).exp() if leaky else code.constant(0))
        for j in code.loop(0, self.parents):
            couplings[j] = odds = (couplings[j] - peak.value).exp()
            mass.value += odds
        scale = code.constant(1) / mass.value
        for j in code.loop(0, self.parents):
            couplings[j] *= scale

    def _iteration_backward(self, r: Value, done: Value) -> None:
        """The last iteration's parents are the result. An earlier one's are in the total of every later one."""
        code, grad_sums, grad_total = self.code, self._terms(2 * r + 1), self.work["grad total"]
        is_sample = code.lanes_below(self.positions - self.first)
        for start in code.loop(0, self.size, self.dim):
            places = [start + e for e in range(self.dim)]
            grads = [self.work["parents"][place].where(is_sample, 0) for place in places]
            grads = [x.where(done < 1, self._joined(grad_total[place])) for x, place in zip(grads, places, strict=True)]
            sums = [self.sums[r * self.size + place] for place in places]
            for place, value in zip(places, *emit_squash(sums, grads), strict=True):
                grad_sums[place] = value
                self.grad_bias[place] += value
        for _ in code.only_if((r.like(-1) if self.variant.has_prior else self.earliest) < r):
            for tile in self._tiles():
                for _ in code.only_if(done < 1) if self.variant.has_weight else []:
                    self._restore_couplings(tile)
                self._agreements(tile, grad_sums, 2 * r)
                for k in code.loop(*tile):
                    self._couple_backward(self._factors(2 * r, k), self._factors(2 * r + 1, k), k)
                self._add_votes(tile, 2 * r, grad_total)

    def _couple_backward(self, grad: Array, couplings: Array, k: Value) -> None:
        """Replace the gradient of a child's couplings by that of its logits."""
        mean = Variable(self.code.constant(0))
        for j in self.code.loop(0, self.parents):
            mean.value += couplings[j] * grad[j]
        for j in self.code.loop(0, self.parents):
            grad[j] = couplings[j] * (grad[j] - mean.value)
            if self.variant.has_prior:
                self.grad_prior[k * self.parents + j] += grad[j]

    def _tap_backward(self, tap: Value) -> None:
        run, has_weight = self.variant.run, self.variant.has_weight
        if has_weight:
            self._gather(self._rows(self.source, tap), self.work["tap"], run * self.sizes.columns)
        for k in self.code.loop(tap, tap + run):
            self._child_backward(k)
        self._scatter(self.work["grad tap"], self._rows(self.grad_source, tap), run * self.sizes.columns, has_weight)

    def _child_backward(self, k: Value) -> None:
        code, sizes, run, has_weight = self.code, self.sizes, self.variant.run, self.variant.has_weight
        child, grad_child = (self.work[name].at(k % run * sizes.columns) for name in ("tap", "grad tap"))
        if has_weight:
            products.transpose_child(code, sizes, child, self.work["transposed"])
            for d in range(sizes.columns):
                grad_child[d] = code.constant(0)
        for j in code.loop(0, self.parents):
            running = [Variable(code.constant(0)) for _ in range(self.dim)]
            for slot in code.loop(2 * self.earliest + 1, 2 * self.iterations):
                factor, term = self._factors(slot, k)[j], self._terms(slot).at(j * self.dim)
                for e, component in enumerate(running):
                    component.value += factor * term[e]
            grad_vote = self.work["grad vote"] if has_weight else grad_child.at(j * self.dim)
            for e, component in enumerate(running):
                grad_vote[e] = component.value
            if has_weight:
                pair = k * self.parents + j
                products.add_child_gradient(code, sizes, self._matrix(self.weight, pair), grad_vote, grad_child)
                sums = self.matrix_sums.at(pair * sizes.pair_size)
                products.add_matrix_gradient(code, sizes, self.work["transposed"], grad_vote, sums)

    def _tiles(self) -> Iterator[tuple[Value, Value]]:
        step = max(1, _TILE // self.size)
        for start in self.code.loop(0, self.children, step):
            yield start, (start + step).at_most(self.children)

    def _agreements(self, tile: tuple[Value, Value], parents: Array, slot: Value) -> None:
        for j in self.code.loop(0, self.parents):
            parent = [parents[j * self.dim + e] for e in range(self.dim)]
            for k in self.code.loop(*tile):
                self._factors(slot, k)[j] = dot(self._votes(k, j), parent)

    def _add_votes(self, tile: tuple[Value, Value], slot: Value, sums: Array) -> None:
        for j in self.code.loop(0, self.parents):
            running = [Variable(sums[j * self.dim + e]) for e in range(self.dim)]
            for k in self.code.loop(*tile):
                factor = self._factors(slot, k)[j]
                for component, vote in zip(running, self._votes(k, j), strict=True):
                    component.value += factor * vote
            for e, component in enumerate(running):
                sums[j * self.dim + e] = component.value

    def _joined(self, x: Value) -> Value:
        """A sum over the children, given each lane's part of it."""
        if self.variant.folded:
            for power in range(WIDTH.bit_length() - 1):
                x = x + x.shuffled([lane ^ (1 << power) for lane in range(WIDTH)])
        return x

    def _gather(self, row: Callable[[Index], Array], target: Array, width: int) -> None:
        """Put `width` numbers of each position along the lanes."""
        for top, left, count in self._squares(width):
            lines = [row(top + lane).read(left, count) for lane in range(LANES)]
            lines = [line.shuffled([min(d, count - 1) for d in range(LANES)]) for line in lines]
            for d, line in enumerate(transposed_square(lines)[:count]):
                target.at(left + d, step=1)[top] = line

    def _scatter(self, source: Array, row: Callable[[Index], Array], width: int, add: bool) -> None:
        """The reverse. Lanes past the last position repeat its row, so they go first, and it is written last."""
        for top, left, count in self._squares(width):
            lines = [source.at(left + min(d, count - 1), step=1).read(top, LANES) for d in range(LANES)]
            for lane, line in reversed(list(enumerate(transposed_square(lines)))):
                target, line = row(top + lane), line.shuffled(range(count))
                target[left] = target.read(left, count) + line if add else line

    def _squares(self, width: int) -> Iterator[tuple[Index, Index, int]]:
        """The first lane, the first number and the count of numbers, for each square of registers."""
        for bottom in self.code.loop(0, WIDTH, LANES):
            top = WIDTH - LANES - bottom
            if width >= LANES:
                yield from ((top, left, LANES) for left in self.code.loop(0, width - width % LANES, LANES))
            if width % LANES:
                yield top, width - width % LANES, width % LANES

    def _rows(self, source: Array, k: Value) -> Callable[[Index], Array]:
        """For each lane, where the tap that holds child k lies."""
        tap = source.at(self.offsets[k // self.variant.run])
        return lambda lane: tap.at(self.starts[(self.first + lane).at_most(self.positions - 1)])

    def _result_row(self, lane: Index) -> Array:
        position = (self.first + lane).at_most(self.positions - 1)
        return self.result.at((position // WIDTH if self.variant.folded else position) * self.size)

    def _votes(self, k: Value, j: Value) -> list[Value]:
        vote = self.work["votes"].at(k * self.size + j * self.dim)
        return [vote[e] for e in range(self.dim)]

    def _factors(self, slot: Value, k: Value) -> Array:
        return self.work["factors"].at(
            ((2 * self.in_group * self.iterations + slot) * self.children + k) * self.parents
        )

    def _terms(self, slot: Value) -> Array:
        return self.work["terms"].at((self.in_group * (2 * self.iterations + 1) + slot) * self.size)

    def _matrix(self, weight: Array, pair: Value) -> Array:
        return weight.at(pair * (self.dim * self.sizes.columns))
