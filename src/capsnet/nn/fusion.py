"""Layers in a row, of which neighbours run as one where that saves a sweep over the feature map."""

from typing import Any, Literal

import torch
from torch import Tensor

from capsnet.nn.convolution import Convolution
from capsnet.ops.convolution import convolution
from capsnet.ops.normalisation import batch_norm_activation
from capsnet.ops.operators import is_exporting

BATCH_NORMS = {1: torch.nn.BatchNorm1d, 2: torch.nn.BatchNorm2d, 3: torch.nn.BatchNorm3d}
ACTIVATIONS = {"relu": torch.nn.ReLU, "silu": torch.nn.SiLU}

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_FEWEST_FOLDED = 2**15  # input values; on fewer, rescaling the filters takes longer than the sweep


class FusedSequential(torch.nn.Sequential):
    """A `Sequential` whose batch norms join the activation after them in training, and else the convolution before.

    The layers and their weights stay as they are. One that has a hook runs by itself.
    """

    def forward(self, input: Tensor) -> Tensor:
        x, layers = input, list(self)
        while layers:
            is_pair = len(layers) > 1 and not any(map(_has_hooks, layers[:2]))
            joint = _joint(x, *layers[:2]) if is_pair else None
            x, layers = (layers[0](x), layers[1:]) if joint is None else (joint, layers[2:])
        return x


def normalised(x: Tensor, norm: torch.nn.Module, activation: Literal["none", "relu"] = "none") -> Tensor:
    """`norm(x)` and the activation, in the kernels if it is a batch norm in training."""
    if _is_usual_norm(norm) and norm.training and not _has_hooks(norm):
        return _by_batch(x, norm, activation)
    return norm(x).relu_() if activation == "relu" else norm(x)


def _joint(x: Tensor, first: Any, second: Any) -> Tensor | None:
    """What the two layers make of x, if they can run as one."""
    if _is_usual_norm(first) and first.training:
        for name, kind in ACTIVATIONS.items():
            if type(second) is kind:
                return _by_batch(x, first, name)
    if type(first) is Convolution and _is_usual_norm(second) and not second.training and _is_worth_folding(x, first):
        scale = second.weight * (second.running_var + second.eps).rsqrt()
        weight, bias = first.weight * scale.view(-1, *[1] * (x.ndim - 1)), second.bias - scale * second.running_mean
        options = {name: getattr(first, name) for name in ("stride", "padding", "relu_input", "backend")}
        return convolution(x, weight, bias, **options)
    return None


def _by_batch(x: Tensor, norm: Any, activation: str) -> Tensor:
    norm.num_batches_tracked.add_(1)
    vectors = norm.weight, norm.bias, norm.running_mean, norm.running_var
    return batch_norm_activation(x, *vectors, norm.momentum, norm.eps, activation)


def _has_hooks(layer: torch.nn.Module) -> bool:
    return any(getattr(layer, kind) for kind in _HOOKS)


def _is_usual_norm(layer: Any) -> bool:
    return type(layer) in BATCH_NORMS.values() and layer.affine and layer.track_running_stats and bool(layer.momentum)


def _is_worth_folding(x: Tensor, layer: Convolution) -> bool:
    if torch.is_grad_enabled() or is_exporting() or torch.compiler.is_compiling() or layer.bias is not None:
        return False
    return x.is_cpu and x.dtype == torch.float32 and x.numel() >= max(_FEWEST_FOLDED, 2 * layer.weight.numel())
