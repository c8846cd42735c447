"""Writes the kernel of a sweep. Samples lie along the vector lanes, so a block of them runs the arithmetic of one.

for each tile of children, whose matrices then stay in the second-level cache
    for each block of samples, whose parents' tensors are first copied side by side
        for each child, stage and parent: the stage's formulas, with the vote's components unrolled
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from capsnet.ops.jit import products
from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Array, Code, Index, Kernel, Value, Variable, total
from capsnet.ops.jit.products import WIDTH, Sizes, transposed_size
from capsnet.ops.sweep.formula import REDUCED, VOTES, Formula, Output, dims, in_order

_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "subtract": lambda x, y: x.code.emit(x.kind, f"fsub {x}, {y.name}"),  # unfused, so a logit less its peak is 0
    "multiply": Value.__mul__,
    "reciprocal": lambda x: x.like(1) / x,
    "sqrt": lambda x: x.call("sqrt"),
    "exp": Value.exp,
    "maximum": lambda x, y: x.call("maximum", y),
    "at_least": lambda x, y: x.like(0).where(x < y, 1),
    "detach": lambda x: x,
}
_AHEAD = 2  # children. No processor foresees reads that lie a whole batch apart
_GROUP = 4  # children
_CHAINS = 2  # partial sums over a vote's components, so that each addition need not wait for the last


class Time(NamedTuple):
    stage: int
    phase: int


class Schedule:
    """The order in which formulas are evaluated for one child. Everything is computed as early as it can be.

    A reduction over the parents ends a stage, since its result is known only after the last parent. Within a stage, a
    sum over a vote's components likewise ends a phase.
    """

    def __init__(self, roots: Sequence[Formula]) -> None:
        self.roots, self.formulas = roots, in_order(roots)
        self.times: dict[Formula, Time] = {}  # when each is computed; for a reduction, when its terms are added up
        for x in self.formulas:
            self.times[x] = max(map(self.ready, x.operands), default=Time(0, 0))
        self.stages = 1 + max(self.ready(x).stage for x in roots)

    def ready(self, x: Formula) -> Time:
        """When its value can first be used."""
        stage, phase = self.times[x]
        axis = REDUCED.get(x.operation)
        return Time(stage + 1, 0) if axis == "j" else Time(stage, phase + (axis == "e"))


class VoteGradient(NamedTuple):
    """The gradient of the votes, and what to make of it."""

    formula: Formula
    wants_children: bool
    wants_weight: bool


class Compiled(NamedTuple):
    run: Kernel
    used: dict[int, str]  # the places of the inputs that it reads, and their axes
    work: "Work"


class _Strided:
    """An argument with the samples innermost, followed by the strides of its other two axes, which are named."""

    def __init__(self, code: Code, axes: str, part_stride: Index = 0) -> None:
        self.array = code.array().at(code.part * part_stride)
        self.strides = {axis: code.integer() for axis in axes}

    def at(self, axes: str, **index: Index) -> Array:
        place = self.array.at(index["b"]) if "b" in axes else self.array
        for axis in (axis for axis in self.strides if axis in axes):
            place = place.at(self.strides[axis] * index[axis])
        return place


@cache
def compile_sweep(sizes: Sizes, outputs: tuple[Output, ...], gradient: VoteGradient | None) -> Compiled:
    return _Writer(sizes, outputs, gradient).write()


class _Writer:
    """`index` holds the loops' present indices, and `values` what has been computed for the present pair."""

    def __init__(self, sizes: Sizes, outputs: tuple[Output, ...], gradient: VoteGradient | None) -> None:
        self.sizes, self.outputs, self.gradient = sizes, outputs, gradient
        self.schedule = Schedule([output.formula for output in outputs] + ([gradient.formula] if gradient else []))
        self.code = code = Code(sizes.dtype, WIDTH)
        self.batch, self.children, self.types, self.parents, self.tile = (code.integer() for _ in range(5))
        self.splits_batch, self.weight = code.integer(), code.array()
        self.buffer, self.grad_weight = (code.array().at(code.part * code.integer(), step) for step in (WIDTH, 1))
        self.u, self.grad_u = _Strided(code, "ie"), _Strided(code, "ie")
        self.used = {int(x.number): x.axes for x in self.schedule.formulas if x.operation == "input"}
        self.inputs = {place: _Strided(code, dims(axes)[1:]) for place, axes in self.used.items()}
        self.results = [_Strided(code, dims(output.axes)[1:], code.integer()) for output in outputs]
        self.index: dict[str, Any] = {}
        self.values: dict[tuple[Formula, int | None], Value] = {}
        self.running: dict[Formula, Variable] = {}
        self.wants_children, self.wants_weight = gradient[1:3] if gradient else (False, False)
        # Several iterations' parents overflow the first cache. With one stage, children can share a fetch.
        self.group = _GROUP if gradient and self.schedule.stages == 1 else 1
        self.work = Work(sizes, self.schedule, outputs, self.group, self.wants_weight)

    def write(self) -> Compiled:
        code = self.code
        blocks, by_batch = (self.batch + (WIDTH - 1)) // WIDTH, self.splits_batch.like(0) < self.splits_batch
        first_block, last_block = code.share(blocks)
        start, stop = code.share(self.children)
        start, stop = start.like(0).where(by_batch, start), self.children.where(by_batch, stop)
        samples = first_block.where(by_batch, 0) * WIDTH, last_block.where(by_batch, blocks) * WIDTH
        for first in code.loop(start, stop, self.tile):
            last = (first + self.tile).at_most(stop)
            if self.wants_weight:
                for k in code.loop(0, (last - first) * self.parents * self.work.pair_size, LANES):
                    self._matrix_sums(0, 0)[k] = code.constant(0, code.vector(LANES))
            for _ in self._loop("b", *samples, WIDTH):
                # Lanes past the batch may hold NaN, and the weight's gradient sums over the lanes.
                self.is_sample = code.lanes_below(self.batch - self.index["b"])
                self._start_block(start < first)
                for leader in code.loop(first, last, self.group):
                    self.first, self.leader, self.end = first, leader, (leader + self.group).at_most(last)
                    self._write_group()
                self._end_block()
            if self.wants_weight:
                self._finish_matrices(first, last)
        return Compiled(code.compile(), self.used, self.work)

    def _loop(self, axis: str, start: Index, stop: Index, step: int = 1) -> Iterator[None]:
        for index in self.code.loop(start, stop, step):
            self.index[axis] = index
            yield

    def _start_block(self, has_sums: Value) -> None:
        """Fetch the parents' tensors, and the sums over the earlier tiles if there are any."""
        starts = [-math.inf if output.reduction == "max" else 0 for output in self.outputs]
        for k in (k for k, output in enumerate(self.outputs) if output.axes == "b"):
            place = self.results[k].at("b", **self.index)
            place[0] = place[0].where(has_sums, starts[k])
        for _ in self._loop("j", 0, self.parents):
            for k in (k for k, output in enumerate(self.outputs) if output.axes == "bj"):
                place = self.results[k].at("bj", **self.index)
                place[0] = place[0].where(has_sums, starts[k])
            for e in range(self.sizes.out_dim):
                for x in self.work.copied:
                    self._slot(x)[e] = self.inputs[int(x.number)].at("bje", **self.index, e=e)[0]
                for k in self.work.summed:
                    self._slot(k)[e] = self.results[k].at("bje", **self.index, e=e)[0].where(has_sums, 0)

    def _end_block(self) -> None:
        for _ in self._loop("j", 0, self.parents):
            for k in self.work.summed:
                for e in range(self.sizes.out_dim):
                    self.results[k].at("bje", **self.index, e=e)[0] = self._slot(k)[e]

    def _each_child(self) -> Iterator[None]:
        for i in self.code.loop(self.leader, self.end) if self.group > 1 else [self.leader]:
            self.index["i"] = i
            yield

    def _write_group(self) -> None:
        schedule = self.schedule
        for _ in self._each_child():
            self._load_child()
        self.values = {}
        for stage in range(schedule.stages):
            if self.group == 1:
                self._start_stage(stage)
            outside = self.values
            for _ in self._loop("j", 0, self.parents):
                for _ in self._each_child():
                    self.values = dict(outside)
                    if stage == 0:
                        self._prefetch_pair()
                    for phase in range(1 + max(schedule.ready(x).phase for x in schedule.formulas)):
                        self._write_phase(Time(stage, phase))
            self.values = outside | {(x, None): running.value for x, running in self.running.items()}
        for _ in self._each_child():
            for d in range(self.sizes.in_dim if self.wants_children else 0):
                self.grad_u.at("bie", **self.index, e=d)[0] = self._slot("grad child")[d]

    def _load_child(self) -> None:
        child = self._slot("child")
        for d in range(self.sizes.in_dim):
            child[d] = self.u.at("bie", **self.index, e=d)[0].where(self.is_sample, 0)
            self._prefetch(self.u, "bie", e=d)
            if self.wants_children:
                self._slot("grad child")[d] = self.code.constant(0)
                self._prefetch(self.grad_u, "bie", e=d)
        if self.wants_weight:
            products.transpose_child(self.code, self.sizes, child, self._slot("transposed"))
        self.held = products.held(self.sizes, child) if self.group == 1 else None

    def _prefetch_pair(self) -> None:
        arrays = [self.inputs[place] for place, axes in self.used.items() if axes == "bij"]
        for array in arrays + [self.results[k] for k, output in enumerate(self.outputs) if output.axes == "bij"]:
            self._prefetch(array, "bij")
        size = self.sizes.rows * self.sizes.columns
        ahead = self._matrix(self.weight).at(self.parents * (size * self.group))
        for k in range(0, size, 64 // self.sizes.dtype.itemsize):
            ahead.prefetch(k)

    def _prefetch(self, array: _Strided, axes: str, **index: Index) -> None:
        ahead = array.at(axes, **self.index | index | {"i": self.index["i"] + max(_AHEAD, self.group)})
        ahead.prefetch(0, to_write=array in (*self.results, self.grad_u))

    def _start_stage(self, stage: int) -> None:
        """Compute what is the same for all parents, and start the reductions over them."""
        self.running = {}
        for x, time in self.schedule.times.items():
            if time.stage == stage and REDUCED.get(x.operation) == "j":
                self.running[x] = Variable(self.code.constant(0 if x.operation == "sum_j" else -math.inf))
            elif time.stage == stage and x.operands and "j" not in x.axes:
                self._value(x)
        for k, output in enumerate(self.outputs):
            if "j" not in output.axes and self.schedule.ready(output.formula).stage == stage:
                self._write_output(k, self._value(output.formula))

    def _write_phase(self, now: Time) -> None:
        self.now, self.values = now, {key: value for key, value in self.values.items() if key[1] is None}
        formulas = [x for x, time in self.schedule.times.items() if time == now and x.operands and "e" not in x.axes]
        outputs = [k for k, (x, axes, _) in enumerate(self.outputs) if "j" in axes and self.schedule.ready(x) == now]
        for x in formulas:
            if REDUCED.get(x.operation) == "j":
                combine = Value.__add__ if x.operation == "sum_j" else Value.at_least
                self.running[x].value = combine(self.running[x].value, self._value(x.operands[0]))
            elif "j" in x.axes and x.operation != "sum_e":
                self._keep(x, self._compute(x))
        for k in outputs:
            if k not in self.work.summed:
                self._write_output(k, self._value(self.outputs[k].formula))
        self._write_components(
            [x for x in formulas if x.operation == "sum_e"], [k for k in outputs if k in self.work.summed]
        )

    def _write_components(self, sums: list[Formula], outputs: list[int]) -> None:
        code, sizes, gradient = self.code, self.sizes, self.gradient
        if gradient and self.schedule.ready(gradient.formula) != self.now:
            gradient = None
        chains = {x: [code.constant(-0.0)] * _CHAINS for x in sums}
        for e in range(sizes.out_dim):
            for x in sums:
                chains[x][e % _CHAINS] += self._value(x.operands[0], e)
            for k, term in [(k, self._value(self.outputs[k].formula, e)) for k in outputs]:
                self._slot(k)[e] += term
            if gradient:
                self._slot("grad vote")[e] = self._value(gradient.formula, e).where(self.is_sample, 0)
        for x in sums:
            self._keep(x, total(chains[x]))
        if gradient and self.wants_children:
            products.add_child_gradient(
                code, sizes, self._matrix(self.weight), self._slot("grad vote"), self._slot("grad child")
            )
        if gradient and self.wants_weight:
            matrix_sums = self._matrix_sums(self.index["i"] - self.first, self.index["j"])
            products.add_matrix_gradient(code, sizes, self._slot("transposed"), self._slot("grad vote"), matrix_sums)

    def _write_output(self, k: int, value: Value) -> None:
        _, axes, reduction = self.outputs[k]
        place = self.results[k].at(axes, **self.index)
        if "i" not in axes:
            value = place[0].at_least(value) if reduction == "max" else place[0] + value
        place[0] = value

    def _finish_matrices(self, first: Value, last: Value) -> None:
        for _ in self._loop("i", first, last):
            for _ in self._loop("j", 0, self.parents):
                sums = self._matrix_sums(self.index["i"] - first, self.index["j"])
                products.finish_matrix_gradient(self.sizes, sums, self._matrix(self.grad_weight))

    def _value(self, x: Formula, e: int | None = None) -> Value:
        e = e if "e" in x.axes else None
        if (x, e) not in self.values:
            if x is VOTES and self.now == self.work.vote_times[0]:
                self._vote(e or 0)
            elif x in self.work.lengths:
                return self._slot(x)[e or 0]
            else:
                self.values[x, e] = self._compute(x, e)
        return self.values[x, e]

    def _compute(self, x: Formula, e: int | None = None) -> Value:
        if x.operation == "constant":
            return self.code.constant(x.number)
        if x.operation == "input":
            place = self.inputs[int(x.number)].at(x.axes, **self.index)
            return place[0] if "b" in x.axes else place.repeated(0)
        if x.operation == "so_far":
            return self.results[int(x.number)].at("bj", **self.index)[0] if e is None else self._slot(int(x.number))[e]
        return _ELEMENTWISE[x.operation](*[self._value(operand, e) for operand in x.operands])

    def _vote(self, first: int) -> None:
        votes = products.votes_from(
            self.code, self.sizes, self._matrix(self.weight), self.held or self._slot("child"), first
        )
        for e, vote in enumerate(votes, first):
            self._keep(VOTES, vote, e)

    def _keep(self, x: Formula, value: Value, e: int | None = None) -> None:
        self.values[x, e] = value
        if x in self.work.lengths:
            self._slot(x)[e or 0] = value

    def _slot(self, key: object) -> Array:
        if isinstance(key, str):
            return self.work.of_child(self.buffer, key, self.index["i"] - self.leader)
        return self.work.of_parent(self.buffer, key, self.parents, self.index["j"])

    def _matrix(self, weight: Array) -> Array:
        i = self.index["i"] % self.types if self.sizes.shared else self.index["i"]
        return weight.at((i * self.parents + self.index["j"]) * (self.sizes.rows * self.sizes.columns))

    def _matrix_sums(self, i: Index, j: Index) -> Array:
        return self.work.matrix_sums(self.buffer, self.parents, i, j)


class Work:
    """Where a kernel keeps its vectors: each child's of a group, those for each parent, and the matrices' gradients.

    A parent's are found by their formula or, for a running sum, by the place of its output.
    """

    def __init__(
        self, sizes: Sizes, schedule: Schedule, outputs: Sequence[Output], group: int, wants_weight: bool
    ) -> None:
        reads = [(operand, time) for x, time in schedule.times.items() if "e" not in x.axes for operand in x.operands]
        reads += [(x, schedule.ready(x)) for x in schedule.roots]
        uses = {(x, time) for read, time in reads for x in _needed_for(read)}
        kept = {x for x, time in uses if x.operands and "j" in x.axes and schedule.times[x].stage < time.stage}

        self.vote_times = sorted(time for x, time in uses if x is VOTES)
        self.copied = [x for x in schedule.formulas if x.operation == "input" and "e" in x.axes]
        self.summed = [k for k, output in enumerate(outputs) if "e" in output.axes]
        wide = [*self.copied, *self.summed]
        if len(self.vote_times) > 1:
            wide.append(VOTES)
        self.lengths = dict.fromkeys(wide, sizes.out_dim) | {x: 1 for x in schedule.formulas if x in kept}
        self._by_parent, self._parent = _places(self.lengths)
        own = {"child": sizes.in_dim, "grad child": sizes.in_dim, "grad vote": sizes.out_dim}
        self._by_child, self._child = _places(
            own | {"transposed": transposed_size(sizes) // WIDTH if wants_weight else 0}
        )
        self._children = group * self._child
        self.pair_size = sizes.pair_size if wants_weight else 0

    def size(self, parents: int, tile: int) -> int:
        """In numbers."""
        return (self._children + parents * self._parent) * WIDTH + parents * tile * self.pair_size

    def of_child(self, buffer: Array, name: str, in_group: Index) -> Array:
        return buffer.at(in_group * self._child + self._by_child[name])

    def of_parent(self, buffer: Array, key: Any, parents: Value, j: Index) -> Array:
        return buffer.at(parents * self._by_parent[key] + self._children).at(j * self.lengths[key])

    def matrix_sums(self, buffer: Array, parents: Value, in_tile: Index, j: Index) -> Array:
        sums = buffer.at(parents * self._parent + self._children, step=1)
        return sums.at((parents * in_tile + j) * self.pair_size)


def _needed_for(x: Formula) -> Iterator[Formula]:
    """What must be at hand to give x. Formulas that vary along the vote are worked out again wherever they are used."""
    if "e" not in x.axes or x is VOTES:
        yield x
    else:
        for operand in x.operands:
            yield from _needed_for(operand)


def _places(sizes: dict[Any, int]) -> tuple[dict[Any, int], int]:
    """Where each starts if they lie end to end, and their total size."""
    *starts, end = accumulate(sizes.values(), initial=0)
    return dict(zip(sizes, starts, strict=True)), end
