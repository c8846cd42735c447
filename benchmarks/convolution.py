"""Time the convolution beside PyTorch's own on a range of shapes, and print the table of docs/convolution.md.

    python benchmarks/convolution.py [--rounds N] [--rows N ...] [--errors]

A ratio above 1 means that capsnet is faster. Both sides get channels-last maps, and huge pages unless
THP_MEM_ALLOC_ENABLE=0 is set. The error is the largest among the output and the gradients, relative to float64.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # read when torch first allocates

import torch
from torch import Tensor

from capsnet.errors import format_shape
from capsnet.ops.convolution import convolution
from capsnet.ops.convolution.dispatch import choose
from capsnet.ops.convolution.reference import Shape

# Batch, channels in and out, map, kernel, stride, padding.
ROWS = [
    (128, 256, 256, (20, 20), 9, 2, 0),
    (8, 256, 256, (20, 20), 9, 2, 0),
    (1, 256, 256, (20, 20), 9, 2, 0),
    (128, 1, 256, (28, 28), 9, 1, 0),
    (8, 128, 128, (56, 56), 9, 2, 0),
    (32, 64, 64, (28, 28), 7, 1, 3),
    (32, 128, 128, (28, 28), 5, 1, 2),
    (32, 64, 128, (32, 32), 5, 2, 2),
    (64, 128, 128, (14, 14), 3, 1, 1),
    (64, 64, 64, (16, 16), 3, 1, 1),
    (64, 32, 64, (24, 24), 3, 1, 0),
    (64, 24, 48, (14, 14), 3, 1, 1),
    (64, 64, 128, (16, 16), 3, 2, 1),
    (32, 64, 64, (1000,), 15, 1, 7),
    (16, 24, 48, (16, 16, 16), 3, 1, 1),
    (16, 24, 48, (16, 16, 16), 3, 2, 1),
    (4, 32, 32, (24, 24, 24), 9, 2, 0),
]
_LEAST_SECONDS = 0.25  # quick shapes get more rounds


def run(shape: Shape, operands: list[Tensor], upstream: Tensor | None, backend: str) -> list[Tensor]:
    """The output and, given an upstream gradient, the gradients."""
    with torch.set_grad_enabled(upstream is not None):
        y = convolution(*operands, stride=shape.stride, padding=shape.padding, backend=backend)
    if upstream is None:
        return [y]
    return [y.detach(), *torch.autograd.grad(y, [x for x in operands if x.requires_grad], upstream)]


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def speedup(job: Callable[[str], object], rounds: int) -> float:
    """The sides take turns, so that a busy moment slows both."""
    sides = [partial(job, "reference"), partial(job, "auto")]
    rounds = max(rounds, int(_LEAST_SECONDS / min(map(seconds, sides))) // 2)
    return statistics.median(seconds(sides[0]) / seconds(sides[1]) for _ in range(rounds))


def draw(shape: Shape) -> tuple[list[Tensor], Tensor]:
    """The operands and an upstream gradient. A first layer's input, known by its few channels, needs no gradient."""
    x = torch.randn(shape.batch, *shape.size, shape.in_channels).relu().movedim(-1, 1)
    weight = torch.randn(shape.out_channels, shape.in_channels, *shape.kernel, requires_grad=True)
    upstream = torch.randn(shape.batch, *shape.out_size, shape.out_channels).movedim(-1, 1)
    bias = torch.randn(shape.out_channels, requires_grad=True)
    return [x.requires_grad_(shape.in_channels > 3), weight, bias], upstream


def errors(shape: Shape) -> list[float]:
    """Of capsnet and of PyTorch."""
    operands, upstream = draw(shape)
    exact = run(shape, [x.double() for x in operands], upstream.double(), "reference")
    return [
        max(float((x - y).norm() / y.norm()) for x, y in zip(run(shape, operands, upstream, name), exact, strict=True))
        for name in ("auto", "reference")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", type=int, nargs="+", choices=range(len(ROWS)), default=range(len(ROWS)))
    parser.add_argument("--errors", action="store_true", help="measure errors instead of times")
    args = parser.parse_args()
    torch.manual_seed(0)
    measures = "Error | PyTorch's error" if args.errors else "Forward | Forward and backward"
    print(f"| Batch | Channels | Map | Kernel | Stride | Paths | {measures} |\n|{'---|' * 8}")
    for batch, in_channels, out_channels, size, *geometry in (ROWS[row] for row in args.rows):
        shape = Shape(batch, in_channels, out_channels, size, *((value,) * len(size) for value in geometry))
        if args.errors:
            figures = [f"{error:.1e}" for error in errors(shape)]
        else:
            operands, upstream = draw(shape)
            figures = [f"{speedup(partial(run, shape, operands, grad), args.rounds):.1f}" for grad in (None, upstream)]
        paths = " ".join(path[0].upper() for path in choose(shape, "auto", torch.get_num_threads()))
        sizes = [batch, f"{in_channels} → {out_channels}", format_shape(size), format_shape(shape.kernel), geometry[1]]
        print("|", " | ".join(map(str, [*sizes, paths, *figures])), "|", flush=True)


if __name__ == "__main__":
    main()
