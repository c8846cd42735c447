"""What a sweep's kernel keeps in its work buffer, and where.

The buffer holds vectors: first each child's of a group, then those for each parent, then the matrices' gradients.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Array, Index, Value
from capsnet.ops.sweep.cpu.products import WIDTH, Sizes, turned_size
from capsnet.ops.sweep.formula import VOTES, Formula, Output
from capsnet.ops.sweep.schedule import Schedule


class Work:
    """A parent's things are found by their formula or, for a running sum, by the place of its output."""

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
        wide = [*self.copied, *self.summed, *[VOTES] * (len(self.vote_times) > 1)]
        self.lengths = dict.fromkeys(wide, sizes.out_dim) | {x: 1 for x in schedule.formulas if x in kept}
        self._by_parent, self._parent = _places(self.lengths)
        own = {"child": sizes.in_dim, "grad child": sizes.in_dim, "grad vote": sizes.out_dim}
        self._by_child, self._child = _places(own | {"turned": wants_weight * turned_size(sizes) // WIDTH})
        self._children = group * self._child
        self.pair_size = wants_weight * sizes.rows * sizes.row_vectors * LANES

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
