"""Cuts a sweep into programs, and launches it. Nothing here waits for the card."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsnet.ops.sweep.formula import Formula, Layer, Output, shape_of
from capsnet.ops.sweep.triton.kernel import gradient_kernel, sweep_kernel
from capsnet.ops.sweep.triton.tiling import Tile

_PROGRAMS = 1024  # about eight for each multiprocessor of an A100 or H100
_FEWEST_CHILDREN = 8  # for a program, which must also load the parents' tensors and store its sums

lay_out_children = Tensor.contiguous


def lay_out_weight(weight: Tensor) -> Tensor:
    return weight.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)


def sweep(layer: Layer, outputs: tuple[Output, ...], inputs: Sequence[Tensor]) -> list[Tensor]:
    """For each output, its parts along a first axis, which have yet to be joined."""
    (batch, children, _), tile = layer.u.shape, _tile(layer)
    groups = -(-batch // tile.samples)
    splits = max(1, min(_PROGRAMS // groups, children // _FEWEST_CHILDREN))
    lengths = batch, children, tile.parents, tile.rows * tile.repeats
    results = [layer.u.new_empty((1 if "i" in axes else splits, *shape_of(axes, lengths))) for _, axes, _ in outputs]
    _launch(*sweep_kernel(tile, outputs), groups, splits, layer, inputs, results)
    return results


def gradients(layer: Layer, by_votes: Formula, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
    """The gradients of the children and the weight, each None unless it is wanted."""
    (batch, children, _), tile, types = layer.u.shape, _tile(layer), layer.weight.shape[0]
    splits = max(1, min(2 * _PROGRAMS // children, batch // (4 * tile.samples)))
    grad_u = layer.u.new_empty(layer.u.shape)
    parts = layer.u.new_empty((splits * children // types, types, tile.columns, tile.parents, tile.rows))
    _launch(*gradient_kernel(tile, by_votes), children, splits, layer, inputs, [grad_u, parts])
    grad_weight = (parts.sum(0) if len(parts) > 1 else parts[0]).permute(0, 2, 3, 1).contiguous() if wanted[1] else None
    return [grad_u if wanted[0] else None, grad_weight]


def _tile(layer: Layer) -> Tile:
    _, parents, rows, columns = layer.weight.shape
    return Tile(parents, rows, columns, layer.repeats)


def _launch(
    kernel: Any,
    used: list[int],
    groups: int,
    splits: int,
    layer: Layer,
    inputs: Sequence[Tensor],
    results: list[Tensor],
) -> None:
    u, weight = layer.u.contiguous(), layer.weight.permute(0, 3, 1, 2).contiguous()
    tensors = u, weight, *[inputs[place].contiguous() for place in used], *results
    with torch.cuda.device_of(u):  # Triton launches on the current card, wherever the tensors are
        kernel[(groups * splits,)](
            *u.shape[:2],
            len(weight),
            splits,
            *tensors,
            num_warps=_tile(layer).warps,
            num_stages=1,
            enable_fp_fusion=True,
        )
