"""Sweeps on NVIDIA cards: cuts a sweep into programs, writes its Triton kernel as source text, and launches it.

A program holds one child's votes for a few samples in registers. Every value has three axes, (samples, parents,
components), with size 1 where it does not vary. What lies past the end of an axis is loaded as zero, and left out of
every reduction. There is no race: each number has one program that writes it, and none reads what another writes.
Nothing here waits for the card.
"""

import hashlib
import linecache
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from capsnet.ops.operators import Trial, launch, verified
from capsnet.ops.sweep.formula import (
    VOTES,
    Formula,
    Layer,
    Moments,
    Output,
    apply,
    dims,
    given,
    in_order,
    shape_of,
    softmax,
)
from capsnet.ops.sweep.function import Sweeps, reference

_WARP = 256  # numbers of a vote for each warp. Within one warp, a sum needs no shared memory and no barrier
_MOST_VOTES = 4096  # numbers in one sample's votes from a child, padded. More spill out of the registers
_MOST_COLUMNS = 32
_MOST_SUMS = 2**15  # numbers in the gradient of a child's matrices, which stays in registers too
_MOST_NUMBERS = 2**30  # in a tensor, since offsets have 32 bits
_PROGRAMS = 4096  # about 32 for each multiprocessor of an A100 or H100
_FEWEST_CHILDREN = 8  # for a program, which must also load the parents' tensors and store its sums

lay_out_children = Tensor.contiguous

# Like an iteration of EM routing, this has every kind of load, reduction and store.
_TRIED = Moments(softmax(apply("sum_e", VOTES * given(0, "bje"))) * given(1, "bi"), 1e-8)
_OPERATIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "reciprocal": "1 / {0}",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "at_least": "tl.where({0} < {1}, 0.0, 1.0)",
    "detach": "{0}",
    "sum_e": "tl.sum(tl.where(is_e, {0}, 0.0), 2, keep_dims=True)",
    "sum_j": "tl.sum(tl.where(is_j, {0}, 0.0), 1, keep_dims=True)",
    "max_j": "tl.max(tl.where(is_j, {0}, -float('inf')), 1, keep_dims=True)",
}


class Tile(NamedTuple):
    """What one program holds. It depends on shapes alone, so a result never depends on a timing."""

    parents: int
    rows: int  # of a matrix
    columns: int
    repeats: int  # see `Layer.repeats`

    @property
    def padded(self) -> tuple[int, int, int]:
        """The parents, the repeats and the rows, each rounded up to a power of two."""
        parents, repeats, rows = (1 << (size - 1).bit_length() for size in (self.parents, self.repeats, self.rows))
        return parents, repeats, rows

    @property
    def size(self) -> int:
        parents, repeats, rows = self.padded
        return parents * repeats * rows

    def samples(self, for_gradients: bool = False) -> int:
        """The gradients' kernel takes half as many, since its registers also hold a sum for each weight."""
        samples = max(1, min(8, _WARP // self.size))
        return samples if for_gradients or self.size == _MOST_VOTES else 2 * samples

    @property
    def warps(self) -> int:
        needed = self.size * (1 << (max(self.columns, 8) - 1).bit_length()) // (8 * _WARP)
        return max(1, min(4, needed)) if needed <= 8 else 8


def why_too_large(layer: Layer) -> str | None:
    tile, (batch, children, _) = _tile(layer), layer.u.shape
    if tile.size > _MOST_VOTES or tile.columns > _MOST_COLUMNS or tile.size * tile.columns > _MOST_SUMS:
        return f"it needs J·E of at most {_MOST_VOTES}, D of at most {_MOST_COLUMNS} and J·E·D of at most {_MOST_SUMS}"
    largest = max(layer.u.numel(), batch * children * tile.parents, children * layer.weight.shape[1:].numel())
    if largest >= _MOST_NUMBERS:
        return f"it indexes with 32 bits, and this layer needs a tensor of {largest} numbers"
    return None


def is_verified(layer: Layer) -> bool:
    """The layer that is tried ends part-way through a tile and a split."""
    parents, rows, columns, repeats = tile = _tile(layer)
    batch = 2 * tile.samples() + 1
    shapes = {
        "u": (batch, 21, columns * repeats),
        "weight": (7, parents, rows, columns),
        "parents": (batch, parents, rows * repeats),
        "shares": (batch, 21, 1),
    }

    def ours(x: dict[str, Tensor]) -> Tensor:
        return torch.cat(Sweeps(x["u"], x["weight"], "triton")(_TRIED, (x["parents"], x["shares"].exp()))[1:], 2)

    def exact(x: dict[str, Tensor]) -> Tensor:
        return torch.cat(reference(_TRIED, x["u"], x["weight"], x["parents"], x["shares"].exp())[1:], 2)

    return verified(tile, Trial(ours, exact, shapes), layer.u, layer.weight)


def lay_out_input(x: Tensor) -> Tensor:
    return x


def lay_out_weight(weight: Tensor) -> Tensor:
    return weight.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)


def sweep(layer: Layer, outputs: tuple[Output, ...], inputs: Sequence[Tensor]) -> list[Tensor]:
    """For each output, its parts along a first axis, which have yet to be joined."""
    (batch, children, _), tile = layer.u.shape, _tile(layer)
    groups = -(-batch // tile.samples())
    splits = max(1, min(_PROGRAMS // groups, children // _FEWEST_CHILDREN))
    lengths = batch, children, tile.parents, tile.rows * tile.repeats
    results = [layer.u.new_empty((1 if "i" in axes else splits, *shape_of(axes, lengths))) for _, axes, _ in outputs]
    _launch(*sweep_kernel(tile, outputs), groups, splits, layer, inputs, results)
    return results


def gradients(layer: Layer, by_votes: Formula, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
    """The gradients of the children and the weight, each None unless it is wanted."""
    (batch, children, _), tile, types = layer.u.shape, _tile(layer), layer.weight.shape[0]
    splits = max(1, min(2 * _PROGRAMS // children, batch // (4 * tile.samples(True))))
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
    launch(kernel, groups * splits, u, *u.shape[:2], len(weight), splits, *tensors, warps=_tile(layer).warps, stages=1)


@cache
def sweep_kernel(tile: Tile, outputs: tuple[Output, ...]) -> tuple[Any, list[int]]:
    """The kernel, and the places of the inputs that it takes before its results.

    A program takes a tile of samples and every `splits`-th child. A sum over the children has a part for each split.
    """
    writer = _Writer(tile, tile.samples(), [output.formula for output in outputs])
    sums = [k for k, output in enumerate(outputs) if "i" not in output.axes]
    writer.add(0, "group, split = tl.program_id(0) // splits, tl.program_id(0) % splits", *writer.samples("group"))
    writer.add(0, *writer.formulas(lambda x: "i" not in x.axes))
    for k in sums:
        start = "-float('inf')" if outputs[k].reduction == "max" else "0.0"
        writer.add(0, f"sum{k} = tl.full({writer.shape(outputs[k].axes)}, {start}, tl.float32)")
    writer.add(0, "for i in range(split, I, splits):")
    writer.add(1, *writer.matrices(), *writer.children(), *writer.formulas(lambda x: "i" in x.axes))
    for k, (formula, axes, reduction) in enumerate(outputs):
        value = writer.names[formula]
        if k not in sums:
            writer.add(1, f"tl.store(result{k} + {writer.place(axes)}, {value}, {_mask(axes)})")
        else:
            writer.add(1, f"sum{k} = tl.maximum(sum{k}, {value})" if reduction == "max" else f"sum{k} += {value}")
    for k in sums:
        axes = outputs[k].axes
        writer.add(0, f"tl.store(result{k} + {writer.place(axes, '(split * B + b)')}, sum{k}, {_mask(axes)})")
    return writer.compile("sweep", [f"result{k}" for k in range(len(outputs))])


@cache
def gradient_kernel(tile: Tile, by_votes: Formula) -> tuple[Any, list[int]]:
    """As `sweep_kernel`, for `grad_u` (B, I, D) and `grad_weight` (splits, I, columns, J, rows).

    A program takes one child and every `splits`-th tile of samples.
    """
    writer, (parents, repeats, rows), columns = (
        _Writer(tile, tile.samples(True), [by_votes]),
        tile.padded,
        range(tile.columns),
    )
    writer.add(0, "i, split = tl.program_id(0) // splits, tl.program_id(0) % splits", *writer.matrices())
    writer.add(0, f"repeat = tl.arange(0, {repeats})[None, :]")
    writer.add(0, *[f"sum{d} = tl.zeros(({parents}, {repeats * rows}), tl.float32)" for d in columns])
    writer.add(0, f"for group in range(split, tl.cdiv(B, {writer.count}), splits):")
    writer.add(1, *writer.samples("group"), *writer.children(), *writer.formulas(lambda x: True))
    writer.add(1, f"grad = tl.where(is_b & is_j & is_e, {writer.names[by_votes]}, 0.0)")
    writer.add(1, f"sample = group * {writer.count} + tl.arange(0, {writer.count})[:, None]")
    writer.add(1, f"own = grad_u + ((sample * I + i) * {tile.repeats} + repeat) * {tile.columns}")
    for d in columns:
        by_repeat = f"tl.sum(tl.reshape(tl.sum(grad * w{d}, 1), ({writer.count}, {repeats}, {rows})), 2)"
        writer.add(1, f"tl.store(own + {d}, {by_repeat}, (sample < B) & (repeat < {tile.repeats}))")
        writer.add(1, f"sum{d} += tl.sum(grad * u{d}, 0)")
    writer.add(0, f"parent, row = tl.arange(0, {parents})[:, None], tl.arange(0, {rows})[None, :]")
    for d in columns:
        place = f"(((split * I + i) * {tile.columns} + {d}) * {tile.parents} + parent) * {tile.rows} + row"
        value = f"tl.sum(tl.reshape(sum{d}, ({parents}, {repeats}, {rows})), 1)"
        writer.add(0, f"tl.store(grad_weight + {place}, {value}, (parent < {tile.parents}) & (row < {tile.rows}))")
    return writer.compile("vote_gradients", ["grad_u", "grad_weight"])


class _Writer:
    def __init__(self, tile: Tile, count: int, roots: Sequence[Formula]) -> None:
        self.tile, self.count, self.lines = tile, count, list[str]()
        self.names = {x: f"x{k}" for k, x in enumerate(in_order(roots))}
        parents, repeats, rows = tile.padded
        self.add(0, f"j, lane = tl.arange(0, {parents})[None, :, None], tl.arange(0, {repeats * rows})[None, None, :]")
        self.add(0, f"n, r = lane // {rows}, lane % {rows}")  # the repeat and the row
        self.add(0, f"e = {'lane' if rows == tile.rows else f'n * {tile.rows} + r'}")
        self.add(0, f"is_j, is_e = j < {tile.parents}, (n < {tile.repeats}) & (r < {tile.rows})")

    def add(self, depth: int, *lines: str) -> None:
        self.lines += ["    " * (1 + depth) + line for line in lines]

    def samples(self, group: str) -> list[str]:
        return [f"b = {group} * {self.count} + tl.arange(0, {self.count})[:, None, None]", "is_b = b < B"]

    def matrices(self) -> list[str]:
        """The weight lies as (T, columns, J, rows), so that neighbouring threads read neighbouring numbers."""
        parents, rows, columns, _ = self.tile
        place = f"weight + (i % T * {columns * parents} + j) * {rows} + r"
        return [f"w{d} = tl.load({place} + {d * parents * rows}, is_j & is_e, other=0.0)" for d in range(columns)]

    def children(self) -> list[str]:
        _, _, columns, repeats = self.tile
        place, mask = (f"((b * I + i) * {repeats} + n)", "is_b & is_e") if repeats > 1 else ("(b * I + i)", "is_b")
        return [f"u{d} = tl.load(u + {place} * {columns} + {d}, {mask}, other=0.0)" for d in range(columns)]

    def formulas(self, chosen: Callable[[Formula], bool]) -> list[str]:
        return [f"{name} = {self._expression(x)}" for x, name in self.names.items() if chosen(x)]

    def _expression(self, x: Formula) -> str:
        if x is VOTES:
            return " + ".join(f"u{d} * w{d}" for d in range(self.tile.columns))
        if x.operation == "constant":
            return f"tl.full((1, 1, 1), {float(x.number)}, tl.float32)"
        if x.operation == "so_far":
            return f"sum{x.number}"
        if x.operation == "input":
            masking = f", {_mask(x.axes)}, other=0.0" if _mask(x.axes) else ""
            return f"tl.load(input{x.number} + {self.place(x.axes)}{masking})"
        return _OPERATIONS[x.operation].format(*map(self.names.get, x.operands))

    def shape(self, axes: str) -> tuple[int, ...]:
        parents, repeats, rows = self.tile.padded
        return self.count, parents if "j" in axes else 1, repeats * rows if "e" in axes else 1

    def place(self, axes: str, sample: str = "b") -> str:
        """The offsets in a contiguous tensor."""
        lengths = {"i": "I", "j": self.tile.parents, "e": self.tile.rows * self.tile.repeats}
        offset = sample if "b" in axes else "tl.zeros((1, 1, 1), tl.int32)"
        for axis in (axis for axis in dims(axes)[1:] if axis in axes):
            offset = f"({offset} * {lengths[axis]} + {axis})"
        return offset

    def compile(self, name: str, results: list[str]) -> tuple[Any, list[int]]:
        used = sorted({int(x.number) for x in self.names if x.operation == "input"})
        sizes = ["B", "I", "T", "splits"]
        arguments = ", ".join([*sizes, "u", "weight", *(f"input{place}" for place in used), *results])
        source = "\n".join([f"def {name}({arguments}):", *self.lines, ""])
        # Triton compiles a function from its source, which it looks up by the file's name.
        file = f"<capsnet {name} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
        exec(compile(source, file, "exec"), namespace)
        return triton.jit(namespace[name], do_not_specialize=sizes), used


def _mask(axes: str) -> str:
    return " & ".join(f"is_{axis}" for axis in axes if axis != "i")
