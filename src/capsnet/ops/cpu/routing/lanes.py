"""Moves samples between the first axis, (B, count), and the lanes, (blocks, count, LANES)."""

from capsnet.ops.cpu.jit import kernel, share
from capsnet.ops.cpu.simd import LANES, Pointer, at

_RUN = 256  # numbers of a sample moved at a time, so that the lanes stay in the first cache until they are full


@kernel
def to_lanes(part: int, parts: int, rows: Pointer, lanes: Pointer, batch: int, count: int) -> None:
    """Lanes past the last sample get zeros."""
    start, stop = share(count, part, parts)
    for first in range(0, batch, LANES):
        for run in range(start, stop, _RUN):
            for lane in range(LANES):
                present = first + lane < batch
                source, target = at(rows, (first + lane) * count), at(lanes, first * count + lane)
                for k in range(run, min(run + _RUN, stop)):
                    target[k * LANES] = source[k] if present else 0


@kernel
def from_lanes(part: int, parts: int, lanes: Pointer, rows: Pointer, batch: int, count: int) -> None:
    start, stop = share(count, part, parts)
    for first in range(0, batch, LANES):
        for run in range(start, stop, _RUN):
            for lane in range(min(LANES, batch - first)):
                source, target = at(lanes, first * count + lane), at(rows, (first + lane) * count)
                for k in range(run, min(run + _RUN, stop)):
                    target[k] = source[k * LANES]
