"""Tensors (B, ...) with the samples innermost, as the kernels read and write them.

In memory the samples are padded to whole blocks. The padding may hold anything, and no result depends on it.
"""

from functools import cache, lru_cache
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.buffers import recycled
from capsnet.ops.jit.emitter import Code, Kernel
from capsnet.ops.jit.threads import parts_for
from capsnet.ops.sweep.cpu.products import WIDTH

_GRAIN = 50_000


def padded(batch: int) -> int:
    return -(-batch // WIDTH) * WIDTH


def empty_samples_last(shape: tuple[int, ...], dtype: torch.dtype, count: int = 1) -> list[Tensor]:
    """So many tensors, which lie one after another in memory."""
    size, strides = _layout(shape)
    memory = recycled((count * size,), dtype)
    return [memory.as_strided(shape, strides, k * size) for k in range(count)]


def samples_last(x: Tensor) -> Tensor:
    """x, copied unless it lies so already."""
    shape, (size, strides) = x.shape, _layout(x.shape)
    fits = x.stride() == strides or all(n == 1 or a == b for n, a, b in zip(shape, x.stride(), strides, strict=True))
    if fits and (shape[0] % WIDTH == 0 or x.untyped_storage().nbytes() >= (x.storage_offset() + size) * x.itemsize):
        return x
    return copy_samples_last(empty_samples_last(shape, x.dtype)[0], x)


def copy_samples_last(target: Tensor, x: Tensor) -> Tensor:
    """`target.copy_(x)`, for a target with the samples innermost."""
    if not x.is_contiguous():
        return target.copy_(x)
    batch, size = x.shape[0], x.shape[1:].numel()
    _transpose(x, size, target, padded(batch), batch, size)
    return target


def samples_first(x: Tensor) -> Tensor:
    """x, contiguous. If its samples are innermost, that is several times quicker than torch's copy."""
    if x.is_contiguous() or x.stride(0) != 1:
        return x.contiguous()
    rows, result = x.movedim(0, -1).flatten(0, -2), x.new_empty(x.shape)
    _transpose(rows, rows.stride(0), result, rows.shape[0], *rows.shape)
    return result


@lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """The numbers in memory, and the strides."""
    *strides, size = accumulate(reversed(shape[1:]), mul, initial=padded(shape[0]))
    return size, (1, *reversed(strides))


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
