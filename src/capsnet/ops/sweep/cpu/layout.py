"""Tensors with the samples innermost, and padded to whole blocks, as the kernels read and write them."""

from functools import cache

import torch
from torch import Tensor

from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Code, Kernel
from capsnet.ops.jit.threads import parts_for
from capsnet.ops.sweep.cpu.products import WIDTH

_GRAIN = 50_000


def padded(batch: int) -> int:
    return -(-batch // WIDTH) * WIDTH


def samples_last(x: Tensor) -> Tensor:
    """(B, m, n, ...) as a contiguous (m, n, ..., padded B). It is copied only if it does not lie so already."""
    batch, moved = x.shape[0], x.movedim(0, -1)
    if batch == padded(batch) and moved.is_contiguous():
        return moved
    result = (x.new_empty if batch == padded(batch) else x.new_zeros)((*moved.shape[:-1], padded(batch)))
    if x.is_contiguous():
        _transpose(x, x.numel() // batch, result, padded(batch), batch, x.numel() // batch)
    else:
        result[..., :batch] = moved
    return result


def samples_first(x: Tensor) -> Tensor:
    """x, contiguous. If its samples are innermost, that is several times quicker than torch's copy."""
    if x.is_contiguous() or x.stride(0) != 1:
        return x.contiguous()
    rows, result = x.movedim(0, -1).flatten(0, -2), x.new_empty(x.shape)
    _transpose(rows, rows.stride(0), result, len(rows), *rows.shape)
    return result


def _transpose(source: Tensor, source_step: int, target: Tensor, target_step: int, rows: int, columns: int) -> None:
    parts = parts_for(rows * columns, _GRAIN)
    _transposition(source.dtype, rows > columns)(parts, source, source_step, target, target_step, rows, columns)


@cache
def _transposition(dtype: torch.dtype, is_tall: bool) -> Kernel:
    """target[column, row] = source[row, column]. The parts share out the longer side, which is the outer loop."""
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
