"""The convolution's arguments, the choice between PyTorch's own and the kernels, and the kernels' operator.

Each pass of the operator takes its own path. The kernels give the value and the first backward derivative, and higher
derivatives go to the direct path.
"""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsnet.errors import CapsnetError, format_shape
from capsnet.ops.checks import check_backend, check_compatible, is_autocasting, per_axis
from capsnet.ops.convolution import matmul, reference, transform, winograd
from capsnet.ops.convolution.reference import Shape, Sizes, dense_strides, output_strides, with_strides
from capsnet.ops.convolution.tiling import MOST_TAPS, PANEL, can_transform, padded, plan
from capsnet.ops.internals import is_plain_backward, is_transformed
from capsnet.ops.jit.runtime import recycled
from capsnet.ops.operators import (
    PLAIN_TYPES,
    cannot_serve,
    define_operator,
    why_no_cpu_kernels,
)

BACKENDS = ("auto", "reference", "transform", "winograd", "patches")

_PATHS: dict[str, Any] = {"reference": reference, "transform": transform, "winograd": winograd, "patches": matmul}
_LARGE_KERNEL = 16  # taps in a phase
_MARGIN = 3.0 if sys.platform == "darwin" else 1.2  # there PyTorch has matrix units, which the kernels do not use
_CALL = 4e5 * PANEL  # what each thread could have done while Python prepares a step
_CACHED_PAIRS = 128**2  # of channels, from which the Winograd path's weights leave the second-level cache
_LEAST_WORK = 1e8  # below it, the gain would not repay the time that compiling the kernels takes


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    relu_input: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Convolve x (B, C, *size) with weight (O, C, *kernel), as `torch.nn.functional.conv1d`, `2d` or `3d` does."""
    rank = weight.dim() - 2
    if rank not in (1, 2, 3) or 0 in weight.shape:
        raise CapsnetError(
            f"A convolution's weight needs 3, 4 or 5 axes, none of them empty, and is {format_shape(weight.shape)}."
        )
    stride = per_axis("stride", stride, rank, least=1)
    padding = per_axis("padding", padding, rank, least=0)
    check_backend(backend, BACKENDS, "convolution back end")
    _check_operands(x, weight, bias, padding)
    if backend == "auto":
        use_kernels = _why_unsupported(x, weight, stride, backend) is None and _is_preferred(x, weight, stride, padding)
    else:
        use_kernels = backend != "reference"
        if use_kernels and (reason := _why_unsupported(x, weight, stride, backend)) is not None:
            raise cannot_serve(backend, reason)
    if not use_kernels or is_transformed(x, weight, bias) or reference.skips_positions(weight, stride):
        return reference.direct(x.relu() if relu_input else x, weight, bias, stride, padding)
    bias = None if bias is None else bias.to(weight.dtype)  # under autocast, the kernels keep the weight's precision
    frozen = not (weight.requires_grad and torch.is_grad_enabled())
    saved = 0 if frozen or torch.compiler.is_compiling() else _saved_size(Shape.of(x, weight, stride, padding), backend)
    y, _ = _convolve(x.to(weight.dtype), weight, bias, stride, padding, bool(relu_input), backend, frozen, saved)
    return y.to(torch.get_autocast_dtype("cpu")) if backend == "auto" and is_autocasting(x.device) else y


def _why_unsupported(x: Tensor, weight: Tensor, stride: Sizes, backend: str) -> str | None:
    """Why the kernels cannot serve the call, if they cannot."""
    if weight.dtype not in (torch.float32, torch.float64):
        return f"it needs float32 or float64, and the weight is {weight.dtype}"
    if backend == "transform" and not can_transform(weight.shape[2:], stride):
        return f"it takes kernels of up to {MOST_TAPS} times the stride, and this is {format_shape(weight.shape[2:])}"
    if backend == "winograd" and not winograd.can_serve(tuple(weight.shape), stride):
        return "it takes 3×3 kernels with a stride of 1, and channels in multiples of 8"
    return why_no_cpu_kernels(x)


def _is_preferred(x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes) -> bool:
    if weight.dtype != torch.float32:
        return False
    if torch.compiler.is_compiling():
        return not is_autocasting(x.device)  # sizes may be symbols here, so the operator chooses when it runs
    if type(x) not in PLAIN_TYPES or type(weight) not in PLAIN_TYPES:
        return False
    paths = choose(Shape.of(x, weight, stride, padding), "auto", torch.get_num_threads())
    if is_autocasting(x.device):  # half precision at most doubles PyTorch's speed, which large kernels still beat
        return paths.forward == "transform" and math.prod(weight.shape[2:]) >= _LARGE_KERNEL * math.prod(stride)
    if paths.forward != "reference":
        return True
    # The operator's result has its channels last, and a quicker gradient alone does not pay for the copy.
    same_layout = x.dim() > 3 and paths != DIRECT and x.movedim(1, -1).is_contiguous()
    return same_layout and torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)


def _saved_size(shape: Shape, backend: str) -> int:
    """The numbers that the forward pass saves for the backward one."""
    return sum(plan(shape).saved_sizes) if set(choose(shape, backend, torch.get_num_threads())) == {"transform"} else 0


def _check_operands(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sizes) -> None:
    if x.dim() != weight.dim() or x.shape[1] != weight.shape[1]:
        raise CapsnetError(
            f"This convolution needs a batch of {weight.dim() - 2}-dimensional maps with {weight.shape[1]} channels "
            f"on the second axis, and the input is {format_shape(x.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise CapsnetError(
            f"The bias needs a number for each of {weight.shape[0]} output channels, and is {format_shape(bias.shape)}."
        )
    axes = zip(x.shape[2:], padding, weight.shape[2:], strict=True)
    if any(size < 1 or size + 2 * pad < taps for size, pad, taps in axes):
        raise CapsnetError(
            f"A {format_shape(weight.shape[2:])} kernel does not fit a {format_shape(x.shape[2:])} map with padding "
            f"{format_shape(padding)}. Use a larger input, more padding or a smaller kernel."
        )
    for name, operand in (("weight", weight), ("bias", bias)):
        if operand is not None:
            check_compatible(f"convolution's {name}", operand, "its input is", x)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int], relu: bool, backend: str,
    frozen: bool, saved_size: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    shape = Shape.of(x, weight, stride, padding)
    bias = None if bias is None else bias.contiguous()
    path, saved = _PATHS[choose(shape, backend, torch.get_num_threads()).forward], recycled((saved_size,), x.dtype)
    return path.forward(x, weight, bias, shape, relu, frozen, saved), saved


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, saved: Tensor, stride: list[int], padding: list[int], relu: bool,
    backend: str, wanted: list[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    shape = Shape.of(x, weight, stride, padding)
    paths = choose(shape, backend, torch.get_num_threads())[1:]
    results = [x.new_empty(0), x.new_empty(0)]
    for name in dict.fromkeys(paths):
        served = [wants and path == name for wants, path in zip(wanted, paths, strict=True)]
        if any(served):
            grads = _PATHS[name].backward(grad, x, weight, shape, relu, served, saved)
            for index, operand in enumerate((x, weight)):
                if served[index]:
                    results[index] = with_strides(grads[index], dense_strides(operand))
    return tuple(results)


def _forward_shapes(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int], *others: Any
) -> tuple[Tensor, Tensor]:
    shape = Shape.of(x, weight, stride, padding)
    y = x.new_empty_strided((shape.batch, shape.out_channels, *shape.out_size), output_strides(shape))
    return y, x.new_empty(others[-1])


def _backward_shapes(grad: Tensor, x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    operands = zip((x, weight), others[-1], strict=True)
    return tuple(torch.empty_like(operand) if wants else x.new_empty(0) for operand, wants in operands)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.options = inputs[3:-2]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 9
    x, weight, saved = ctx.saved_tensors
    stride, padding, relu = ctx.options[:3]
    wanted = list(ctx.needs_input_grad[:2])
    if is_plain_backward(grad):
        grads = _derivative(grad, x, weight, saved, *ctx.options, wanted)
    else:
        grads = reference.backward(grad, x, weight, Shape.of(x, weight, stride, padding), relu, wanted)
    bias_grad = grad.sum((0, *range(2, grad.dim()))) if ctx.needs_input_grad[2] else None
    return *(result if wants else None for result, wants in zip(grads, wanted, strict=True)), bias_grad, *[None] * 6


class Paths(NamedTuple):
    """For each pass, the name of the path that computes it."""

    forward: str
    x_grad: str
    weight_grad: str


DIRECT = Paths("reference", "reference", "reference")


@lru_cache(maxsize=1024)
def choose(shape: Shape, backend: str, threads: int) -> Paths:
    """Which path each pass takes. That depends on sizes and threads alone, never on a timing.

    Costs are times, counted in multiply-adds at the processor's peak. Their factors are rounded from a fit to some 200
    random shapes, and the margin covers the fit's scatter. `benchmarks/convolution.py` shows how well the choice does.
    """
    if not shape.batch:
        return DIRECT
    if backend != "auto":
        return Paths(backend, "reference" if backend == "patches" else backend, backend)
    if shape.multiply_adds < _LEAST_WORK:
        return DIRECT
    costs = {
        "reference": [cost / _MARGIN for cost in _direct_costs(shape)],
        "patches": [cost + _CALL * threads for cost in _patch_costs(shape)],
        "transform": list(_transform_costs(shape, threads)),
        "winograd": list(_winograd_costs(shape, threads)),
    }
    return Paths(*(min(costs, key=lambda path: costs[path][index]) for index in range(3)))


def _direct_costs(shape: Shape) -> tuple[float, float, float]:
    """PyTorch rearranges the weights on every call, and skips the padding except for the weight's gradient."""
    inputs, weights, outputs = _counts(shape)
    moves = 130 * weights + 20 * (inputs + outputs)
    sums = 1.15 * shape.multiply_adds * _share_inside(shape)
    if shape.in_channels < 8:  # too few for its vectors
        sums = 1.6 * shape.multiply_adds
    weight_sums = (2.0 if len(shape.size) == 3 else 1.3) * shape.multiply_adds
    return sums + moves, sums + moves, max(sums, weight_sums) + moves + 30 * inputs


def _patch_costs(shape: Shape) -> tuple[float, float, float]:
    inputs, weights, outputs = _counts(shape)
    cost = 1.2 * shape.multiply_adds * padded(shape.out_channels) / shape.out_channels + 40 * inputs + 15 * outputs
    return cost + 35 * weights, math.inf, cost + 300 * weights


def _transform_costs(shape: Shape, threads: int) -> tuple[float, float, float]:
    if shape.in_channels < 8 or not can_transform(shape.kernel, shape.stride):
        return math.inf, math.inf, math.inf
    inputs, weights, outputs = _counts(shape)
    moves = 100 * weights + 15 * (inputs + outputs)
    cost = 1.4 * plan(shape).cost + moves + _CALL * threads * (plan(shape).steps + 1)
    # Should the input have its channels first, planes of whole pages all fall into one set of the cache.
    cache_conflicts = 100 * inputs if math.prod(shape.size) % 1024 == 0 else 0
    return cost, cost + cache_conflicts, cost


def _winograd_costs(shape: Shape, threads: int) -> tuple[float, float, float]:
    channels, outputs = shape.in_channels, shape.out_channels
    if channels * outputs >= _CACHED_PAIRS or not winograd.can_serve((outputs, channels, *shape.kernel), shape.stride):
        return math.inf, math.inf, math.inf
    tiles = winograd.tile_count(shape.batch, shape.out_size)
    waste = PANEL / 2 / min(map(winograd.lanes_for, (channels, outputs)))  # in vectors that are not full
    cost = tiles * (50 * channels * outputs + 28 * PANEL * (channels + outputs)) * (1 + waste) / 2
    cost += 160 * PANEL * channels * outputs + _CALL * threads
    return cost, cost, cost


def _counts(shape: Shape) -> tuple[int, int, int]:
    """How many inputs, weights and outputs there are."""
    return (
        shape.batch * shape.in_channels * math.prod(shape.padded_size),
        shape.in_channels * shape.out_channels * math.prod(shape.kernel),
        shape.batch * shape.out_channels * math.prod(shape.out_size),
    )


def _share_inside(shape: Shape) -> float:
    """About what share of the multiplications meet the map, and not its padding."""
    axes = zip(shape.padding, shape.kernel, shape.stride, shape.out_size, strict=True)
    return math.prod(max(0.25, 1 - pad * (pad + stride) / (stride * taps * size)) for pad, taps, stride, size in axes)


_OPTIONS = "int[] stride, int[] padding, bool relu, str backend"
_FORWARD = f"(Tensor x, Tensor weight, Tensor? bias, {_OPTIONS}, bool frozen, int saved_size) -> (Tensor, Tensor)"
_BACKWARD = f"(Tensor grad, Tensor x, Tensor weight, Tensor saved, {_OPTIONS}, bool[] wanted) -> (Tensor, Tensor)"
_convolve = define_operator("convolution", _FORWARD, _forward, _forward_shapes)
_derivative = define_operator("convolution_backward", _BACKWARD, _backward, _backward_shapes)
torch.library.register_autograd(_convolve, _differentiate, setup_context=_save)
