"""Transposes a matrix, several times as fast as torch's copy."""

from functools import cache

import torch
from torch import Tensor

from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Code, Kernel
from capsnet.ops.jit.threads import parts_for

_GRAIN = 50_000


def transpose(source: Tensor, source_step: int, target: Tensor, target_step: int, rows: int, columns: int) -> None:
    """target[column, row] = source[row, column]. A step is the distance from one row to the next."""
    parts = parts_for(rows * columns, _GRAIN)
    _transposition(source.dtype, rows > columns)(parts, source, source_step, target, target_step, rows, columns)


@cache
def _transposition(dtype: torch.dtype, is_tall: bool) -> Kernel:
    """The parts share out the longer side, which is the outer loop."""
    code = Code(dtype, LANES)
    source, source_step, target, target_step = code.array(), code.integer(), code.array(), code.integer()
    sides = [code.integer(), code.integer()]
    longer, shorter = sides if is_tall else reversed(sides)
    start, stop = code.share((longer + (LANES - 1)) // LANES)
    for outer in code.loop(start * LANES, stop * LANES, LANES):
        for inner in code.loop(0, shorter, LANES):
            top, left = (outer, inner) if is_tall else (inner, outer)
            origin, to = source.at(top * source_step + left), target.at(left * target_step + top)
            height, width = (sides[0] - top).at_most(LANES), (sides[1] - left).at_most(LANES)
            is_whole = height * width // LANES**2
            for _ in code.loop(0, is_whole):
                for k in range(LANES):  # no processor follows a stream for each of hundreds of rows
                    (to if is_tall else origin).prefetch((target_step if is_tall else source_step) * k + 32)
                lines = [origin[source_step * k] for k in range(LANES)]
                for _ in range(LANES.bit_length() - 1):  # each round of interleaving moves one bit of row to column
                    pairs = zip(lines[: LANES // 2], lines[LANES // 2 :], strict=True)
                    lines = [upper.shuffled(_interleaved(half), lower) for upper, lower in pairs for half in (0, 1)]
                for k, line in enumerate(lines):
                    to[target_step * k] = line
            for row in code.loop(0, height * (1 - is_whole)):
                for column in code.loop(0, width):
                    to[column * target_step + row] = origin.read(row * source_step + column, 1)
    return code.compile()


def _interleaved(half: int) -> list[int]:
    return [half * LANES // 2 + lane // 2 + lane % 2 * LANES for lane in range(LANES)]
