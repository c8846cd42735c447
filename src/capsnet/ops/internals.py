"""Every use of PyTorch's private names, so that a new version of it can break this one file only."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

LIBRARY = torch._C.__file__  # through which the OpenMP runtime that torch has loaded can be found


def promise(fact: bool) -> None:
    """Tell an export something about sizes that it cannot work out. Elsewhere this would only import SymPy."""
    if torch.compiler.is_compiling():
        torch._check(fact)


def cpu_has_bfloat16() -> bool:
    """Whether the processor has instructions for it."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def fills_fresh_memory() -> bool:
    """Whether `torch.empty` is filled with NaN."""
    return torch.are_deterministic_algorithms_enabled() and torch._C._get_deterministic_fill_uninitialized_memory()


def has_hooks(layer: torch.nn.Module) -> bool:
    return any((layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks))


def own_tensors(layer: torch.nn.Module) -> list[Tensor | None]:
    """Its parameters and then its buffers, several times as fast as by their names."""
    return [*layer._parameters.values(), *layer._buffers.values()]


def backward_call() -> int:
    """A number that tells the present call of `backward` from all others."""
    return torch._C._current_graph_task_id()


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed(*tensors: Tensor | None) -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. Kernels serve neither."""
    if torch._C._are_functorch_transforms_active():
        return True
    return is_forward_mode() and any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def is_plain_backward(grad: Tensor) -> bool:
    """Whether a backward pass is neither recorded for a higher derivative, nor transformed, nor batched."""
    return not (torch.is_grad_enabled() or is_transformed(grad) or torch._C._functorch.is_legacy_batchedtensor(grad))
