"""What a kernel runs with: as many threads as torch has, and memory that lasts from call to call.

torch's OpenMP workers spin for a while after each operation, so a second pool would fight them for the cores. Kernels
therefore run on torch's own workers where those can be reached, and on plain threads elsewhere. Memory is kept because
touching fresh pages costs several times more than a copy.
"""

import ctypes
import math
import os
import threading
import weakref
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

from capsnet.ops.internals import LIBRARY, fills_fresh_memory
from capsnet.ops.jit.assembly import compile_assembly

# A frame is [parts, threads, the function that numbers a thread or 0, kernel, a counter for each thread, arguments].
# A thread takes its own stretch of the parts, whose memory its cache may still hold, and then helps the others.
_WORKER = """
define void @kernel(ptr %frame) {
start:
  %head = load {i64, i64, ptr, ptr}, ptr %frame
  %parts = extractvalue {i64, i64, ptr, ptr} %head, 0
  %threads = extractvalue {i64, i64, ptr, ptr} %head, 1
  %number = extractvalue {i64, i64, ptr, ptr} %head, 2
  %kernel = extractvalue {i64, i64, ptr, ptr} %head, 3
  %counters = getelementptr i64, ptr %frame, i64 4
  %words = getelementptr i64, ptr %counters, i64 %threads
  %unnumbered = icmp eq ptr %number, null
  br i1 %unnumbered, label %begin, label %ask
ask:
  %short = call i32 %number()
  %asked = zext i32 %short to i64
  br label %begin
begin:
  %own = phi i64 [0, %start], [%asked, %ask]
  br label %stretch
stretch:
  %visited = phi i64 [0, %begin], [%following, %next]
  %shifted = add i64 %own, %visited
  %owner = urem i64 %shifted, %threads
  %counter = getelementptr i64, ptr %counters, i64 %owner
  %before = mul i64 %parts, %owner
  %after = add i64 %before, %parts
  %first = udiv i64 %before, %threads
  %stop = udiv i64 %after, %threads
  br label %take
take:
  %taken = atomicrmw add ptr %counter, i64 1 monotonic
  %part = add i64 %first, %taken
  %more = icmp slt i64 %part, %stop
  br i1 %more, label %run, label %next
run:
  call void %kernel(i64 %part, i64 %parts, ptr %words)
  br label %take
next:
  %following = add i64 %visited, 1
  %again = icmp slt i64 %following, %threads
  br i1 %again, label %stretch, label %done
done:
  ret void
}"""
# A core fetches ahead of what it reads, and would take the start of the next part's buffer from its owner.
GAP = 4096  # numbers to leave between them

_MOST_BYTES_KEPT = 2**28  # by one name
_thread = threading.local()  # its `buffers` map a name and a dtype to a buffer and its latest view

_RECYCLED_BYTES = range(2**20, 2**28 + 1)  # the C library reuses smaller blocks by itself
_MOST_IDLE_BYTES, _MOST_IDLE = 2**29, 64
_idle: list[Tensor] = []  # the oldest first
_lock = threading.Lock()  # for taking blocks out. Appending needs none


def parts_for(work: int, grain: int) -> int:
    """How many parts to cut `work` into: one for each of torch's threads, if each then gets `grain` or more."""
    return max(1, min(torch.get_num_threads(), work // grain))


def run_parts(kernel: int, parts: int, words: Sequence[int]) -> None:
    """Call the C function at the address `kernel` as kernel(part, parts, words), once for each part."""
    threads = 1 if parts == 1 else torch.get_num_threads()
    number = _thread_number if threads > 1 and _openmp_parallel is not None else 0
    frame = array("q", (parts, threads, number, kernel, *[0] * threads, *words))
    address, work = frame.buffer_info()[0], _worker()
    if threads == 1:
        work(address)
    elif _openmp_parallel is not None:
        _openmp_parallel(work, address, threads, 0)  # a team of another size would make OpenMP replace its threads
    else:
        with ThreadPoolExecutor(threads) as pool:  # which waits, so no thread outlives the tensors it writes to
            for _ in range(min(parts, threads) - 1):
                pool.submit(work, address)
            work(address)


@cache
def _worker() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compile_assembly(_WORKER))


def _find_openmp() -> tuple[Any, int]:
    """The entry to the OpenMP runtime that torch has loaded, if there is one, and the address of its thread numbers."""
    try:
        library = ctypes.CDLL(LIBRARY)
        parallel, number = library.GOMP_parallel, library.omp_get_thread_num
    except (OSError, AttributeError):
        return None, 0
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return parallel, ctypes.cast(number, ctypes.c_void_p).value or 0


def _leave_openmp() -> None:
    """In a forked process, OpenMP would wait for ever for its parent's workers."""
    global _openmp_parallel
    _openmp_parallel = None


_openmp_parallel, _thread_number = _find_openmp()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_openmp)


def scratch(name: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """An uninitialised, contiguous CPU tensor, valid until this thread next asks for `name`.

    It must be neither returned to the user nor saved for a backward pass. Like `torch.empty`, it is filled with NaN
    under `torch.use_deterministic_algorithms`, which is how tests show that nothing is read before it is written.
    """
    buffers = vars(_thread).setdefault("buffers", {})
    buffer, view = buffers.get((name, dtype), (None, None))
    if view is None or view.shape != shape:
        count = math.prod(shape)
        with torch.inference_mode(False):  # an inference tensor could not be written to by later calls
            if buffer is None or buffer.numel() < count:
                buffer = torch.empty(count, dtype=dtype, device="cpu")
            view = buffer[:count].view(shape)
        if buffer.nbytes <= _MOST_BYTES_KEPT:
            buffers[name, dtype] = buffer, view
    if fills_fresh_memory():
        view.fill_(math.nan)
    return view


def recycled(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty` on the CPU, but in the memory of a dropped tensor of about this size, if there is one.

    It lasts as long as any other tensor, but cannot grow with `resize_`.
    """
    count = math.prod(shape) * dtype.itemsize
    if count not in _RECYCLED_BYTES or torch.are_deterministic_algorithms_enabled():  # which fills fresh memory
        return torch.empty(shape, dtype=dtype, device="cpu")
    step = 1 << (count.bit_length() - 3)  # a few sizes to an octave, so that shapes that keep changing find a block
    size = -(-count // step) * step
    with _lock:
        place = next((k for k in reversed(range(len(_idle))) if _idle[k].nbytes == size), None)
        block = torch.empty(size, dtype=torch.uint8, device="cpu") if place is None else _idle.pop(place)
        while len(_idle) > _MOST_IDLE or sum(x.nbytes for x in _idle) > _MOST_IDLE_BYTES:
            del _idle[0]
    # Only the result's storage holds this array, so the block is idle again just when nothing can reach its numbers.
    array = block.numpy()[:count]
    weakref.finalize(array, _idle.append, block)
    return torch.frombuffer(array, dtype=dtype).resize_(shape)  # no view, so that autograd may add to it in place
