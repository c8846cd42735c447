"""Sums over the votes that never form the votes.

The number  Σ couplings[b,p,t,j] · parents[b,j,e] · weight[t,j,e,d] · children[b,p,t,d]  (p a position, t a type) is
linear in each of its four operands. Its gradient by the parents is the weighted sum of the votes, and its gradient by
the couplings is the agreement. A derivative of any of the four gradients is another of the four, so one function
serves for every order, and it saves nothing but its operands.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from capsnet.ops.checks import is_autocasting

CHILDREN, WEIGHT, COUPLINGS, PARENTS = range(4)
_TYPE_AXIS = {CHILDREN: 2, WEIGHT: 0, COUPLINGS: 2}

# Numbers in a chunk's largest temporary: within the cache on a CPU, enough to hide the launches elsewhere.
_CPU_CHUNK, _DEVICE_CHUNK = 2**20, 2**25


def contract(wanted: int, *others: Tensor) -> Tensor:
    """The gradient by the operand `wanted`, given the other three in order."""
    # Dynamo refuses a function that defines a forward derivative.
    function = _Contraction if torch.compiler.is_compiling() else _ContractionWithTangent
    return function.apply(wanted, *others)


def _contract_chunk(wanted: int, operands: dict[int, Tensor]) -> Tensor:
    if wanted in (WEIGHT, PARENTS):
        pooled = torch.einsum("bptj,bptd->btjd", operands[COUPLINGS], operands[CHILDREN])
        if wanted == WEIGHT:
            return torch.einsum("btjd,bje->tjed", pooled, operands[PARENTS])
        return torch.einsum("btjd,tjed->bje", pooled, operands[WEIGHT])
    expected = torch.einsum("tjed,bje->btjd", operands[WEIGHT], operands[PARENTS])
    if wanted == COUPLINGS:
        return torch.einsum("btjd,bptd->bptj", expected, operands[CHILDREN])
    return torch.einsum("btjd,bptj->bptd", expected, operands[COUPLINGS])


def _contract_in_chunks(wanted: int, operands: dict[int, Tensor]) -> Tensor:
    by_child = operands[COUPLINGS if wanted == CHILDREN else CHILDREN]
    batch, _, types, _ = by_child.shape
    parents = operands[PARENTS if wanted == WEIGHT else WEIGHT].shape[1]
    width = operands[WEIGHT if wanted == CHILDREN else CHILDREN].shape[3]
    step = max(1, (_CPU_CHUNK if by_child.is_cpu else _DEVICE_CHUNK) // max(1, batch * parents * width))
    pieces: list[Tensor] = []
    for start in range(0, types, step):
        size = min(step, types - start)
        chunk = {k: x if k == PARENTS else x.narrow(_TYPE_AXIS[k], start, size) for k, x in operands.items()}
        piece = _contract_chunk(wanted, chunk)
        pieces.append(pieces.pop() + piece if pieces and wanted == PARENTS else piece)
    return torch.cat(pieces, _TYPE_AXIS.get(wanted, 0))


def _named(wanted: int, others: tuple[Tensor, ...]) -> dict[int, Tensor]:
    return dict(zip([k for k in range(4) if k != wanted], others, strict=True))


class _Contraction(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(wanted: int, first: Tensor, second: Tensor, third: Tensor) -> Tensor:
        with torch.autocast(first.device.type, enabled=False) if is_autocasting(first.device) else nullcontext():
            return _contract_in_chunks(wanted, _named(wanted, (first, second, third)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.wanted = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        given = _named(ctx.wanted, ctx.saved_tensors)
        operands = {**given, ctx.wanted: grad}
        return None, *(
            contract(k, *[operands[other] for other in range(4) if other != k]) if needed else None
            for k, needed in zip(given, ctx.needs_input_grad[1:], strict=True)
        )


class _ContractionWithTangent(_Contraction):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _Contraction.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Tensor:
        first, second, third = ctx.saved_tensors
        return (
            contract(ctx.wanted, tangents[0], second, third)
            + contract(ctx.wanted, first, tangents[1], third)
            + contract(ctx.wanted, first, second, tangents[2])
        )
