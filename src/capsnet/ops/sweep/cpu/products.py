"""The three products with one child's matrix for one parent: its vote, and the gradients of the child and the matrix."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Array, Code, Index, Value, Variable, total

WIDTH = 16  # samples in a block. Where that takes two registers, they share each weight that is loaded

_SUMS = 8  # registers. That many keep two multiply-add units of latency four busy
_TOGETHER = _SUMS * LANES // WIDTH  # sums over a block
_MOST_UNROLLED = 16  # terms


class Sizes(NamedTuple):
    """All that a kernel is compiled for, beside its formulas."""

    dtype: torch.dtype
    in_dim: int
    out_dim: int
    diagonal: int  # the blocks on each matrix's diagonal; the rest is zero

    @property
    def rows(self) -> int:
        return self.out_dim // self.diagonal

    @property
    def columns(self) -> int:
        return self.in_dim // self.diagonal

    @property
    def run(self) -> int:
        """The matrix's gradient has columns along the lanes. If these are few, each gets a run of this many samples."""
        return max(1, LANES >> (self.columns - 1).bit_length())

    @property
    def row_vectors(self) -> int:
        """How many vectors hold a row of the matrix's gradient."""
        return -(-self.columns * self.run // LANES)


def _sums(code: Code, starts: Sequence[Value], terms: int, term: Callable[[Index], list[Value]]) -> list[Value]:
    """starts[n] + Σ term(k)[n]."""
    sums = [Variable(start) for start in starts]
    for k in range(terms) if terms <= _MOST_UNROLLED else code.loop(0, terms):
        for running, addend in zip(sums, term(k), strict=True):
            running.value += addend
    return [running.value for running in sums]


def _chunks(count: int, most: int) -> list[range]:
    return [range(first, min(first + most, count)) for first in range(0, count, most)]


def votes_from(code: Code, sizes: Sizes, matrix: Array, child: Array, first: int) -> list[Value]:
    """The components of the vote from `first` on, as many as are best computed together."""
    rows = range(first, min(first + _TOGETHER, sizes.out_dim))

    def term(k: Index) -> list[Value]:
        columns = {start: child[k + start] for start in {e // sizes.rows * sizes.columns for e in rows}}
        row = matrix.at(k)
        starts = (e // sizes.rows * sizes.columns for e in rows)
        return [row.repeated(e * sizes.in_dim + start) * columns[start] for e, start in zip(rows, starts, strict=True)]

    return _sums(code, [code.constant(-0.0)] * len(rows), sizes.columns, term)  # LLVM drops the addition of −0


def add_child_gradient(code: Code, sizes: Sizes, matrix: Array, grad_vote: Array, grad_child: Array) -> None:
    for columns in _chunks(sizes.in_dim, _TOGETHER):

        def term(k: Index, columns: range = columns) -> list[Value]:
            rows = {start: grad_vote[k + start] for start in {d // sizes.columns * sizes.rows for d in columns}}
            row = matrix.at(k * sizes.in_dim)
            starts = (d // sizes.columns * sizes.rows for d in columns)
            return [row.repeated(e * sizes.in_dim + d) * rows[e] for d, e in zip(columns, starts, strict=True)]

        for d, value in zip(columns, _sums(code, [grad_child[d] for d in columns], sizes.rows, term), strict=True):
            grad_child[d] = value


def turned_size(sizes: Sizes) -> int:
    """The numbers in a block of one child that `turn_child` has laid out."""
    return WIDTH // sizes.run * sizes.diagonal * sizes.row_vectors * LANES


def turn_child(code: Code, sizes: Sizes, child: Array, turned: Array) -> None:
    """Lay a block of one child (D, WIDTH) out as (runs of samples, diagonal, columns, run)."""
    pitch = sizes.row_vectors * LANES
    for k in code.loop(0, WIDTH // sizes.run):
        source, target = child.at(0, step=1).at(k * sizes.run), turned.at(0, step=1).at(k * (sizes.diagonal * pitch))
        for d in range(sizes.in_dim):
            target[d // sizes.columns * pitch + d % sizes.columns * sizes.run] = source.read(d * WIDTH, sizes.run)


def add_matrix_gradient(code: Code, sizes: Sizes, turned: Array, grad_vote: Array, sums: Array) -> None:
    """Add a block's part to `sums`, (E, row_vectors) vectors, in which a column's run is still to be added up."""
    numbers, turned = grad_vote.at(0, step=1), turned.at(0, step=1)
    for vector in range(sizes.row_vectors):
        for rows in _chunks(sizes.out_dim, _SUMS):

            def term(k: Index, vector: int = vector, rows: range = rows) -> list[Value]:
                children, grads = turned.at(k * (sizes.diagonal * sizes.row_vectors * LANES)), numbers.at(k * sizes.run)
                blocks = {e // sizes.rows for e in rows}
                child = {n: children.read((n * sizes.row_vectors + vector) * LANES, LANES) for n in blocks}
                return [grads.repeated(e * WIDTH, sizes.run, LANES) * child[e // sizes.rows] for e in rows]

            places = [(e * sizes.row_vectors + vector) * LANES for e in rows]
            starts = [sums.read(place, LANES) for place in places]
            for place, value in zip(places, _sums(code, starts, WIDTH // sizes.run, term), strict=True):
                sums[place] = value


def finish_matrix_gradient(sizes: Sizes, sums: Array, grad_matrix: Array, adds: bool) -> None:
    """Write the matrix's gradient from the sums, or add to it. The zeros off the diagonal are left alone."""
    for e in range(sizes.out_dim):
        for vector, columns in enumerate(_chunks(sizes.columns, LANES // sizes.run)):
            runs = sums.read((e * sizes.row_vectors + vector) * LANES, LANES)
            row = total([runs.shuffled(range(k, len(columns) * sizes.run, sizes.run)) for k in range(sizes.run)])
            place = e * sizes.in_dim + e // sizes.rows * sizes.columns + columns.start
            grad_matrix[place] = row + grad_matrix.read(place, len(columns)) if adds else row
