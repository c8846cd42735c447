"""Lays out a sweep's tensors, shares it out between the threads, and runs its kernel."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from capsnet.ops.jit.buffers import scratch
from capsnet.ops.jit.threads import parts_for
from capsnet.ops.sweep.cpu.kernel import VoteGradient, compile_sweep
from capsnet.ops.sweep.cpu.layout import samples_first, samples_last
from capsnet.ops.sweep.cpu.products import WIDTH, Sizes
from capsnet.ops.sweep.formula import Formula, Layer, Output

_GRAIN = 2**19  # multiply-adds that are worth waking a thread for
_TILE_BYTES = 2**18  # of matrices and their gradients in use at a time, which a second-level cache holds
_LEAST_TILE = 8  # children, since the parents' tensors are copied for each tile


def lay_out_children(u: Tensor) -> Tensor:
    """The children as the kernels take them: the same (B, I, D), with the samples innermost."""
    return samples_last(u).movedim(-1, 0)


def contiguous(x: Tensor) -> Tensor:
    return samples_first(x)


def sweep(layer: Layer, outputs: tuple[Output, ...], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Each output, with a first axis for the parts that have yet to be joined."""
    return _Launch(layer).run(outputs, inputs)


def gradients(layer: Layer, by_votes: Formula, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
    """The gradients of the children and the weight, each None unless it is wanted."""
    launch, (u, weight) = _Launch(layer), layer[:2]
    is_shared = len(weight) < u.shape[1]
    copies = launch.parts if is_shared or launch.splits_batch else 1
    grad_u = u.new_empty((*u.shape[1:], len(u))).movedim(-1, 0) if wanted[0] else None
    new = weight.new_zeros if is_shared or layer.diagonal > 1 else weight.new_empty
    grad_weight = new((copies, *weight.shape)) if wanted[1] else None
    launch.run((), inputs, VoteGradient(by_votes, wanted[0], wanted[1], is_shared), grad_u, grad_weight)
    grad_weight = None if grad_weight is None else grad_weight.sum(0) if copies > 1 else grad_weight[0]
    return [None if grad_u is None else grad_u[: layer.batch], grad_weight]


def _laid_out(x: Tensor) -> Tensor:
    """(I, J, E, B). One that is the same for all samples is read number by number, unless it is a parent's vector."""
    return samples_last(x) if len(x) > 1 or x.shape[3] > 1 else x.movedim(0, -1)


class _Launch:
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        types, parents, out_dim, in_dim = layer.weight.shape
        self.sizes = Sizes(layer.weight.dtype, in_dim, out_dim, layer.diagonal)
        self.lengths = {"i": layer.u.shape[1], "j": parents, "e": out_dim}
        blocks, children = len(layer.u) // WIDTH, layer.u.shape[1]
        parts = parts_for(len(layer.u) * children * parents * out_dim * self.sizes.columns, _GRAIN)
        # Each part needs its own copy of what it shares: the parents' sums, or else the weight's gradient.
        is_even = blocks % parts == 0 or blocks >= 8 * parts
        self.splits_batch = children < parts or (is_even and layer.batch * 4 >= types * self.sizes.columns)
        self.parts = min(parts, blocks if self.splits_batch else children)

    def run(
        self, outputs: tuple[Output, ...], inputs: Sequence[Tensor], gradient: VoteGradient | None = None,
        grad_u: Tensor | None = None, grad_weight: Tensor | None = None,
    ) -> list[Tensor]:  # fmt: skip
        u, weight, batch = self.layer[:3]
        types, parents, out_dim, in_dim = weight.shape
        kernel = compile_sweep(self.sizes, len(inputs), outputs, gradient)
        child_bytes = parents * (out_dim * in_dim + kernel.pair_size) * weight.element_size()
        tile = min(u.shape[1], max(_LEAST_TILE, _TILE_BYTES // child_bytes))
        size = kernel.child_size + parents * (kernel.parent_size + tile * kernel.pair_size)
        work = scratch("sweep", (self.parts, -(-size // 64) * 64), weight.dtype)
        laid_out = [_laid_out(x) if k in kernel.used else None for k, x in enumerate(inputs)]
        results = [self._new_result(output) for output in outputs]
        arguments: list[Any] = [batch, u.shape[1], types, parents, tile, self.splits_batch, weight, work, work.stride(0)]
        arguments += [0, 0] if grad_weight is None else [grad_weight, grad_weight.stride(0) * (len(grad_weight) > 1)]
        for x in (u, u if grad_u is None else grad_u):
            arguments += [x, 0, x.stride(1), 0, x.stride(2)]
        for given in laid_out:
            arguments += [0] * 5 if given is None else [given, 0, *given.stride()[:3]]
        for x in results:
            arguments += [x, x.stride(0) * (len(x) > 1), *x.stride()[2:]]
        kernel.run(self.parts, *arguments)
        return results if batch == len(u) else [x[:, :batch] for x in results]

    def _new_result(self, output: Output) -> Tensor:
        """(parts, padded B, I, J, E), with the samples innermost."""
        u, is_reduced = self.layer.u, "i" not in output.axes
        parts = self.parts if is_reduced and not self.splits_batch else 1
        shape = (parts, *[length if axis in output.axes else 1 for axis, length in self.lengths.items()], len(u))
        result = u.new_full(shape, -math.inf if output.reduction == "max" else 0) if is_reduced else u.new_empty(shape)
        return result.movedim(-1, 1)
