"""What dynamic routing does between two sweeps, in one kernel: it joins the parts' sums, and squashes them.

Every tensor is (B, J, E) with the samples innermost.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from capsnet.ops.capsule_kernels import squash
from capsnet.ops.jit.emitter import Code, Kernel, Variable
from capsnet.ops.jit.threads import parts_for
from capsnet.ops.sweep.cpu.layout import padded
from capsnet.ops.sweep.cpu.products import WIDTH

_GRAIN = 10_000


def finish_pass(
    parts: Sequence[Tensor], bias: Tensor | None, earlier: Tensor | None, sums: Tensor, total: Tensor
) -> None:
    """sums = Σ parts + bias, and total = earlier + squash(sums). The bias is (J, E) and contiguous."""
    _run(parts, bias, earlier, sums, total, backward=False)


def start_backward(
    parts: Sequence[Tensor], later: Tensor | None, sums: Tensor, grad: Tensor, grad_sums: Tensor
) -> None:
    """grad = later + Σ parts is the gradient of a pass's parents, and `grad_sums` that of its sums."""
    _run(parts, later, sums, grad, grad_sums, backward=True)


def _run(parts: Sequence[Tensor], *tensors: Tensor | None, backward: bool) -> None:
    batch, parents, width = parts[0].shape
    kernel = _kernel(parts[0].dtype, width, tensors[0] is not None, tensors[1] is not None, backward)
    arguments = [0 if x is None else x for x in tensors]
    kernel(parts_for(batch * parents * width, _GRAIN), len(parts), parents, padded(batch), parts[0], *arguments)


@cache
def _kernel(dtype: torch.dtype, width: int, has_addend: bool, has_other: bool, backward: bool) -> Kernel:
    code = Code(dtype, WIDTH)
    count, parents, batch = (code.integer() for _ in range(3))
    parts, addend, other, joined, result = (code.array() for _ in range(5))
    size = parents * width * batch
    for j in code.loop(*code.share(parents)):
        for b in code.loop(0, batch, WIDTH):
            places = [(j * width + e) * batch + b for e in range(width)]
            starts = [code.constant(0)] * width
            if has_addend:
                starts = [addend[x] if backward else addend.repeated(j * width + e) for e, x in enumerate(places)]
            running = [Variable(start) for start in starts]
            for offset in code.loop(0, count * size, size):
                for total, place in zip(running, places, strict=True):
                    total.value += parts[offset + place]
            values, others = [total.value for total in running], [other[x] for x in places if has_other]
            (found,) = squash(others, values) if backward else squash(values)
            for e, place in enumerate(places):
                joined[place] = values[e]
                result[place] = found[e] + others[e] if has_other and not backward else found[e]
    return code.compile()
