"""The check of the kernels that `auto` runs before it uses them on a card."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from capsnet.ops.routing import factored
from capsnet.ops.routing.reference import Call
from capsnet.ops.routing.triton.tiling import choose_tiles
from capsnet.ops.selfcheck import TOLERANCE, compare, verified

# Enough matrices, in tiles, that every loop of every kernel runs more than once.
_TILES, _POSITIONS = 65, 4

Route = Callable[[Call, bool], Tensor]


class Variant(NamedTuple):
    """Everything about a call that decides which kernels are compiled for it."""

    device: str
    child_dim: int
    parent_dim: int
    exact: bool
    prior: bool
    bias: bool
    iterations: int
    detach_agreement: bool
    gradients: bool


def passes(route: Route, call: Call, exact: bool) -> bool:
    """Whether the kernels that this call needs give the factored path's result on its device. They are tried once."""
    variant = Variant(
        str(call.u.device),
        int(call.weight.shape[3]),
        int(call.weight.shape[2]),
        exact,
        call.prior is not None,
        call.bias is not None,
        min(call.iterations, 3),
        call.detach_agreement,
        torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call[:4]),
    )
    return verified(variant, call.u, lambda: _find_fault(route, variant, call.leaky))


def _find_fault(route: Route, variant: Variant, leaky: bool) -> str | None:
    def call(given: dict[str, Tensor]) -> Call:
        options = variant.iterations, leaky, variant.detach_agreement
        return Call(given["u"], given["weight"], given.get("prior"), given.get("bias"), *options)

    ours, exact = lambda given: route(call(given), variant.exact), lambda given: factored.route(call(given))
    return compare(ours, exact, *_random_layer(variant), variant, TOLERANCE[variant.exact])


def _random_layer(variant: Variant) -> tuple[dict[str, Tensor], Tensor]:
    """A layer that ends part-way through a tile, and a gradient for its result. No global random state is used."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    child_dim, parent_dim = variant.child_dim, variant.parent_dim
    tile, _ = choose_tiles(child_dim, parent_dim, variant.exact)
    batch, types, parents = tile.samples + 3, _TILES * tile.children + 1, 3
    children = types * _POSITIONS
    weight = normal(types, parents, parent_dim, child_dim) * 0.3 / child_dim**0.5  # so that the agreement matters
    operands = {"u": normal(batch, children, child_dim), "weight": weight}
    if variant.prior:
        operands["prior"] = normal(children, parents)
    if variant.bias:
        operands["bias"] = normal(parents, parent_dim)
    return operands, normal(batch, parents, parent_dim)
