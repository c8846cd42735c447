"""The check of the Triton sweeps that `auto` runs before it uses them on a card."""

from typing import NamedTuple

import torch
from torch import Tensor

from capsnet.ops.selfcheck import TOLERANCE, compare, verified
from capsnet.ops.sweep.formula import VOTES, Moments, apply, given, softmax
from capsnet.ops.sweep.function import Sweeps, reference
from capsnet.ops.sweep.triton.tiling import Tile

# Like a pass of EM routing, this has every kind of load, reduction and store.
_PROGRAM = Moments(softmax(apply("sum_e", VOTES * given(0, "bje"))) * given(1, "bi"), 1e-8)


class Variant(NamedTuple):
    device: str
    tile: Tile
    gradients: bool


def passes(u: Tensor, weight: Tensor, tile: Tile) -> bool:
    """Whether sweeps with this tile give the reference's result on the device of u. They are tried once."""
    variant = Variant(str(u.device), tile, torch.is_grad_enabled() and (u.requires_grad or weight.requires_grad))
    return verified(variant, u, lambda: _find_fault(variant))


def _find_fault(variant: Variant) -> str | None:
    """On a layer that ends part-way through a tile and a split. No global random state is used."""
    (parents, rows, columns, repeats), batch = variant.tile, 2 * variant.tile.samples + 1
    generator = torch.Generator().manual_seed(0)
    shapes = {"u": (batch, 21, columns * repeats), "weight": (7, parents, rows, columns), "shares": (batch, 21, 1)}
    shapes |= {"parents": (batch, parents, rows * repeats), "upstream": (batch, parents, 2 * rows * repeats)}
    operands = {name: torch.randn(shape, generator=generator, device="cpu") / 2 for name, shape in shapes.items()}
    upstream = operands.pop("upstream")

    def ours(x: dict[str, Tensor]) -> Tensor:
        return torch.cat(Sweeps(x["u"], x["weight"], "triton")(_PROGRAM, (x["parents"], x["shares"].exp()))[1:], 2)

    def exact(x: dict[str, Tensor]) -> Tensor:
        return torch.cat(reference(_PROGRAM, x["u"], x["weight"], x["parents"], x["shares"].exp())[1:], 2)

    return compare(ours, exact, operands, upstream, variant, TOLERANCE[True])
