"""Sweeps under autograd.

The kernels give the first backward derivative. Each sweep leaves its term of the votes' gradient with the layer, and
the node that all of them depend on turns the terms into gradients in one go. Higher derivatives go to the reference.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from capsnet.ops.checks import without_autocast
from capsnet.ops.operators import is_plain_backward
from capsnet.ops.sweep import passes
from capsnet.ops.sweep.formula import Layer, Moments, Program, dense_votes, evaluate
from capsnet.ops.transposed import contiguous

Terms = dict[int, list[passes.Term]]  # by backward pass, since one may stop short of the layer


class Sweeps:
    """Runs sweeps over one layer's votes."""

    def __init__(self, u: Tensor, weight: Tensor, backend: str) -> None:
        self.weight, self.shape = weight, (*u.shape[:2], weight.shape[1])
        self.is_recorded = torch.is_grad_enabled()
        self._terms: Terms = {}
        self._backend = backend
        self._operands = _LayOut.apply(self._terms, self._backend, u, weight)

    def __call__(self, program: Program, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return _Sweep.apply(self._terms, self._backend, program, *self._operands, *inputs)


def reference(program: Program, u: Tensor, weight: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The same results from stored votes."""
    with without_autocast(u.device):
        votes = torch.cat([dense_votes(vector, weight) for vector in u.split(weight.shape[3], 2)], 3)
        return evaluate(program, votes, inputs)


def _backward_pass() -> int:
    return torch._C._current_graph_task_id()


class _LayOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Terms, backend: str, u: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        ctx.terms, ctx.backend, ctx.is_contiguous = terms, backend, u.is_contiguous()
        ctx.set_materialize_grads(False)
        kernels = passes.kernels(backend)
        operands = kernels.lay_out_children(u).detach(), kernels.lay_out_weight(weight).detach()
        ctx.save_for_backward(*operands)
        return operands

    @staticmethod
    def backward(ctx: Any, grad_u: Tensor | None, grad_weight: Tensor | None) -> tuple[Tensor | None, ...]:
        layer = Layer._make([*ctx.saved_tensors, ctx.backend])
        with torch.no_grad():
            found = passes.vote_gradients(layer, ctx.terms.pop(_backward_pass(), []), ctx.needs_input_grad[2:])
        if found[0] is not None and ctx.is_contiguous:
            found[0] = contiguous(found[0])
        direct = grad_u, grad_weight
        return None, None, *(x if y is None else y if x is None else x + y for x, y in zip(direct, found, strict=True))


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, terms: Terms, backend: str, program: Program, u: Tensor, weight: Tensor,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.terms, ctx.backend, ctx.program = terms, backend, program
        # Detached, because a view that a function has made may not be changed in place.
        results = tuple(x.detach() for x in passes.forward(Layer(u, weight, backend), program, inputs))
        ctx.save_for_backward(u, weight, *inputs, *(results if isinstance(program, Moments) else ()))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (u, weight, *saved), program, wanted = ctx.saved_tensors, ctx.program, ctx.needs_input_grad[5:]
        layer, inputs = Layer(u, weight, ctx.backend), saved[: len(wanted)]
        if not all(map(is_plain_backward, grads)):
            return None, None, None, *torch.func.vjp(partial(reference, program), u, weight, *inputs)[1](grads)
        sweep = program, inputs, list(grads)
        if isinstance(program, Moments):
            sweep = passes.moments_as_sums(program, inputs, saved[len(wanted) :], grads)
        found, terms = passes.backward(layer, *sweep, [*wanted, False][: len(sweep[1])])
        if any(ctx.needs_input_grad[3:5]):
            ctx.terms.setdefault(_backward_pass(), []).extend(terms)
        return *[None] * 5, *found[: len(wanted)]
