"""The check of the kernels that `auto` runs before it uses them on a card."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from capsnet.ops.local import reference
from capsnet.ops.local.reference import Call
from capsnet.ops.local.triton.tiling import Tile, choose_tile
from capsnet.ops.selfcheck import TOLERANCE, compare, verified

_TILES = 3  # of positions, and part of another


class Variant(NamedTuple):
    device: str
    tile: Tile
    has_weight: bool
    gradients: bool


def passes(route: Callable[[Call], Tensor], call: Call) -> bool:
    """Whether the kernels that this call needs give the reference's result on its device. They are tried once."""
    gradients = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call[:3])
    variant = Variant(str(call.source.device), choose_tile(call), call.weight is not None, gradients)
    return verified(variant, call.source, lambda: _find_fault(route, variant))


def _find_fault(route: Callable[[Call], Tensor], variant: Variant) -> str | None:
    """On a line of positions with two taps each, which overlap if there is a weight. No global random state is used."""
    tile, generator = variant.tile, torch.Generator().manual_seed(0)
    count, width = _TILES * tile.positions + 1, tile.run * tile.child_dim
    parents, step = (tile.size // tile.parent_dim, tile.parent_dim), width if variant.has_weight else 2 * width
    shapes = {"source": ((count - 1) * step + 2 * width,), "bias": parents, "upstream": (count, *parents)}
    if variant.has_weight:
        shapes["weight"] = (2 * tile.run, *parents, tile.child_dim)
    operands = {name: 0.3 * torch.randn(shape, generator=generator, device="cpu") for name, shape in shapes.items()}
    upstream = operands.pop("upstream")
    starts, offsets = torch.arange(count, device=variant.device) * step, torch.arange(2, device=variant.device) * width

    def call(given: dict[str, Tensor]) -> Call:
        return Call(given["source"], given.get("weight"), given["bias"], starts, offsets, tile.run, 3, False)

    ours, exact = lambda given: route(call(given)), lambda given: reference.route(call(given))
    return compare(ours, exact, operands, upstream, variant, TOLERANCE[True])
