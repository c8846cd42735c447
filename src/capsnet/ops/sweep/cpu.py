"""Sweeps on the CPU: lays out their tensors, shares the work out between the threads, and runs the kernel.

The kernels read and write tensors (B, ...) with the samples innermost. In memory the samples are padded to whole
blocks. The padding may hold anything, and no result depends on it.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsnet.ops.jit.products import WIDTH, Sizes
from capsnet.ops.jit.runtime import GAP, parts_for, recycled, scratch
from capsnet.ops.sweep.cpu_kernel import Compiled, VoteGradient, compile_sweep
from capsnet.ops.sweep.formula import Formula, Layer, Output, shape_of
from capsnet.ops.transposed import transpose, transposed

_GRAIN = 2**19  # multiply-adds that are worth waking a thread for
_TILE_BYTES = 2**18  # of matrices and their gradients in use at a time, which a second-level cache holds
_USUAL_WORK = 2**19  # numbers. Asking for one size saves making a view for each sweep
_SPARE_PARTS = 4  # for each thread where they need no copies, so that one that is held up does not hold up the rest
_LEAST_TILE = 8  # children, since the parents' tensors are copied for each tile


class _Plan(NamedTuple):
    kernel: Compiled
    parts: int
    splits_batch: bool  # between the parts, which otherwise share out the children
    sizes: tuple[int, ...]  # the kernel's first arguments
    work: int  # numbers in a part's buffer
    results: list[tuple[tuple[int, ...], int]]  # each output's shape, and its number of parts


def sweep(
    layer: Layer, outputs: tuple[Output, ...], inputs: Sequence[Tensor], into: Tensor | None = None
) -> list[list[Tensor]]:
    """For each output, its parts, which lie end to end and have yet to be joined.

    If the last output is no sum over the children, it can be written `into` a tensor with the samples innermost.
    """
    plan, arguments = _plan(layer, outputs, None), list[Any]()
    fresh = plan.results if into is None else plan.results[:-1]
    results = [empty_samples_last(shape, layer.u.dtype, count) for shape, count in fresh]
    results += [] if into is None else [[into]]
    for first, *others in results:
        arguments += [others[0].storage_offset() if others else 0, first, *first.stride()[1:]]
    _run(plan, layer, inputs, arguments)
    return results


def gradients(layer: Layer, by_votes: Formula, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
    """The gradients of the children and the weight, each None unless it is wanted."""
    u, weight = layer[:2]
    is_shared = weight.shape[0] < u.shape[1]
    plan = _plan(layer, (), VoteGradient(by_votes, wanted[0], wanted[1]))
    grad_u = empty_samples_last(u.shape, u.dtype)[0] if wanted[0] else None
    if not wanted[1]:
        _run(plan, layer, inputs, [], grad_u)
        return [grad_u, None]
    copies = plan.parts if is_shared or plan.splits_batch else 1
    grads = recycled((copies, *weight.shape) if copies > 1 else weight.shape, u.dtype)
    if is_shared:
        grads.zero_()
    _run(plan, layer, inputs, [], grad_u, (grads, weight.numel() if copies > 1 else 0))
    return [grad_u, grads.sum(0) if copies > 1 else grads]


def _run(
    plan: _Plan, layer: Layer, inputs: Sequence[Tensor], results: list[Any], grad_u: Tensor | None = None,
    grad_weight: tuple[Any, int] = (0, 0),
) -> None:  # fmt: skip
    u = samples_last(layer.u)  # it is so already, unless a hook on saved tensors has moved it
    work = scratch("sweep", (max(plan.parts * plan.work, _USUAL_WORK),), u.dtype)
    arguments = [*plan.sizes, layer.weight.contiguous(), work, plan.work, *grad_weight]
    for x in (u, u if grad_u is None else grad_u):
        arguments += [x, *x.stride()[1:]]
    for place, axes in plan.kernel.used.items():
        x = samples_last(inputs[place]) if "b" in axes else inputs[place]  # the others are read number by number
        arguments += [x, *x.stride()[1:]]
    plan.kernel.run(plan.parts, *arguments, *results)


def _plan(layer: Layer, outputs: tuple[Output, ...], gradient: VoteGradient | None) -> _Plan:
    shapes = *layer.u.shape[:2], *layer.weight.shape, layer.repeats
    return _plan_for(shapes, layer.u.dtype, torch.get_num_threads(), outputs, gradient)


@lru_cache(maxsize=1024)
def _plan_for(
    shapes: tuple[int, ...],
    dtype: torch.dtype,
    threads: int,
    outputs: tuple[Output, ...],
    gradient: VoteGradient | None,
) -> _Plan:
    batch, children, types, parents, rows, columns, repeats = shapes
    sizes, blocks = Sizes(dtype, rows, columns, repeats, types < children), padded(batch) // WIDTH
    kernel = compile_sweep(sizes, outputs, gradient)
    parts = parts_for(padded(batch) * children * parents * sizes.out_dim * columns, _GRAIN)
    # Each part needs its own copy of what it shares: the parents' sums, or else the weight's gradient.
    is_even = blocks % parts == 0 or blocks >= 8 * parts
    splits_batch = children < parts or (is_even and batch * 4 >= types * columns)
    child_bytes = parents * (rows * columns + kernel.work.pair_size) * dtype.itemsize
    tiles = -(-children // max(_LEAST_TILE, _TILE_BYTES // child_bytes))
    tile = -(-children // tiles)
    work = padded(kernel.work.size(parents, tile)) + GAP
    if parts > 1 and gradient is not None and not (splits_batch or sizes.shared):
        parts *= _SPARE_PARTS
    parts = min(parts, blocks if splits_batch else children)
    lengths = batch, children, parents, sizes.out_dim
    results = [(shape_of(axes, lengths), 1 if splits_batch or "i" in axes else parts) for _, axes, _ in outputs]
    return _Plan(kernel, parts, splits_batch, (batch, children, types, parents, tile, splits_batch), work, results)


def padded(batch: int) -> int:
    return -(-batch // WIDTH) * WIDTH


def empty_samples_last(shape: tuple[int, ...], dtype: torch.dtype, count: int = 1) -> list[Tensor]:
    """So many tensors, which lie one after another in memory."""
    size, strides = _layout(shape)
    memory = recycled((count * size,), dtype)
    if count == 1:  # no view, so that autograd may add to it in place
        return [memory.as_strided_(shape, strides)]
    return [memory.as_strided(shape, strides, k * size) for k in range(count)]


def samples_last(x: Tensor) -> Tensor:
    """x, copied unless it lies so already."""
    shape, (size, strides) = x.shape, _layout(x.shape)
    fits = x.stride() == strides or all(n == 1 or a == b for n, a, b in zip(shape, x.stride(), strides, strict=True))
    if fits and (shape[0] % WIDTH == 0 or x.untyped_storage().nbytes() >= (x.storage_offset() + size) * x.itemsize):
        return x
    return copy_samples_last(empty_samples_last(shape, x.dtype)[0], x)


def lay_out_input(x: Tensor) -> Tensor:
    """With the samples innermost and a gradient, if they need no padding and x varies along the children."""
    if len(x) % WIDTH or x.shape[1] == 1 or not x.is_contiguous():
        return x
    return transposed(x.flatten(1)).T.view(x.shape)


def copy_samples_last(target: Tensor, x: Tensor) -> Tensor:
    """`target.copy_(x)`, for a target with the samples innermost."""
    if not x.is_contiguous():
        return target.copy_(x)
    batch, size = x.shape[0], x.shape[1:].numel()
    transpose(x, size, target, padded(batch), batch, size)
    return target


@lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """The numbers in memory, and the strides."""
    *strides, size = accumulate(reversed(shape[1:]), mul, initial=padded(shape[0]))
    return size, (1, *reversed(strides))


lay_out_children, lay_out_weight = samples_last, Tensor.contiguous
