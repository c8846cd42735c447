"""Keeps the spectra of large weights from call to call, for inference.

A copy of each weight is kept with them, and compared number by number on every call. That is several times quicker
than the transform, and misses no change, not even one through `.data` or NumPy.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from capsnet.ops.convolution import tiling
from capsnet.ops.jit.assembly import LANES
from capsnet.ops.jit.emitter import Code, Kernel, Variable
from capsnet.ops.jit.threads import parts_for

_GRAIN = 100_000
_kept: OrderedDict[object, tuple[Tensor, Tensor]] = OrderedDict()  # the least recently used first
_lock = threading.Lock()


def spectra(weight: Tensor, layout: object, transform: Callable[[], Tensor]) -> Tensor:
    """`transform()`, unless it has been kept for these numbers and this layout. The spectra must not be changed."""
    numbers = _as_they_lie(weight)
    key = layout, weight.dtype, weight.stride(), *numbers[:4].tolist()  # no address: a folded weight is new each time
    with _lock:
        copy, found = _kept.pop(key, (None, None))
    if copy is None or found is None or not _are_equal(copy, numbers):
        copy, found = numbers.clone(), transform()
    with _lock:
        _kept[key] = copy, found
        while sum(kept.numel() for _, kept in _kept.values()) >= tiling.KEPT_NUMBERS.stop:
            _kept.popitem(last=False)
    return found


def _as_they_lie(x: Tensor) -> Tensor:
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).contiguous().flatten()


def _are_equal(x: Tensor, y: Tensor) -> bool:
    """`torch.equal`, on every thread and with vectors."""
    parts, whole = parts_for(len(x), _GRAIN), len(x) // LANES
    distances = x.new_empty(parts, LANES)
    _distance(x.dtype)(parts, x, y, distances, whole)
    return not distances.any() and torch.equal(x[whole * LANES :], y[whole * LANES :])


@cache
def _distance(dtype: torch.dtype) -> Kernel:
    code = Code(dtype, LANES)
    x, y, distances = (code.array(step=LANES) for _ in range(3))
    distance = Variable(code.constant(0))
    for k in code.loop(*code.share(code.integer())):
        distance.value += (x[k] - y[k]).call("fabs")
    distances[code.part] = distance.value
    return code.compile()
