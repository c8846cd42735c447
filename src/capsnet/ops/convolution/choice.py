"""Which path each pass of a convolution takes. That depends on the sizes alone, never on a timing."""

import math
from functools import lru_cache
from typing import NamedTuple

from capsnet.ops.convolution.shape import Shape
from capsnet.ops.convolution.tiling import MOST_TAPS, plan


class Paths(NamedTuple):
    """For each pass, the name of the module that computes it."""

    forward: str
    x_grad: str
    weight_grad: str


DIRECT = Paths("reference", "reference", "reference")


@lru_cache(maxsize=1024)
def choose(shape: Shape, backend: str) -> Paths:
    if not shape.batch:
        return DIRECT
    if backend != "auto":
        return Paths(backend, "reference" if backend == "patches" else backend, backend)
    if shape.multiply_adds < 1e8 or any(k > MOST_TAPS * s for k, s in zip(shape.kernel, shape.stride, strict=True)):
        return DIRECT
    if 2 * plan(shape).cost < shape.multiply_adds:
        return Paths("transform", "transform", "transform")
    if math.prod(shape.kernel) >= 49:
        return Paths("patches", "reference", "patches" if shape.in_channels < 4 else "reference")
    return DIRECT
