"""What the machine allows: the number format of a run, and whether the run will fit in memory."""

from collections.abc import Callable

import psutil
import torch
from torch import Tensor

from capsnet.data.limits import total_memory
from capsnet.errors import CapsnetError
from capsnet.models import Model
from capsnet.ops.internals import cpu_has_bfloat16

_COPIES_OF_WEIGHTS = 9  # weights, gradient, Adam's two, the best so far, and a checkpoint on its way to disk
_COPIES_OF_FROZEN_WEIGHTS = 3
_COPIES_OF_ACTIVATIONS = 2  # what autograd keeps, and the gradients and temporaries around it
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has instructions for it. Without them it is emulated, and slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bfloat16()


def choose_precision(name: str | None, device: torch.device) -> torch.dtype:
    """The format by its name. "mixed", which is the default on a GPU, is the fastest that the device has."""
    if name == "mixed" or (name is None and device.type == "cuda"):
        name = "bfloat16" if has_bfloat16(device) else "float16" if device.type == "cuda" else "float32"
    return getattr(torch, _SHORT_NAMES.get(name or "fp32") or str(name))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    process = psutil.Process()
    limits = [psutil.virtual_memory().available, total_memory() - process.memory_info().rss]
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        limits.append(limit - process.memory_info().vms)
    return max(0, min(limits))


def bytes_for_weights(model: torch.nn.Module) -> int:
    copies = {True: _COPIES_OF_WEIGHTS, False: _COPIES_OF_FROZEN_WEIGHTS}
    return sum(copies[weight.requires_grad] * weight.numel() * weight.element_size() for weight in model.parameters())


def check_weights_fit(model: Model, device: torch.device) -> None:
    """`model` may be on the meta device."""
    needed, free = bytes_for_weights(model), free_bytes(device)
    if needed > free:
        count = sum(weight.numel() for weight in model.parameters())
        raise CapsnetError(
            f"The {model.name} model has {count:,} parameters for these inputs, and needs {_size(needed)} to train at "
            f"any batch size. {_size(free)} is free on {device}. Pass a smaller --size, or use --model small."
        )


def check_batch_fits(
    model: Model, loss_of: Callable[[int], Tensor], batch_size: int, processes: int, accumulate: int
) -> None:
    """`loss_of(n)` is the loss of n samples. What autograd keeps for two sizes of batch gives the need of one."""
    _, two, three = (_kept_bytes(loss_of, size) for size in (2, 2, 3))  # a first call may check or prepare its kernels
    device, each = model.input_mean.device, max(1, _COPIES_OF_ACTIVATIONS * (three - two))
    fixed, free = bytes_for_weights(model), free_bytes(device)
    at_once = -(-batch_size // (processes * accumulate))
    if fixed + each * at_once <= free:
        return
    fitting = int(0.9 * (free - fixed)) // each
    remedy = "Not even one sample fits: pass a smaller --size."
    if fitting >= 1:
        remedy = (
            f"Pass --batch-size {fitting * processes}, or keep the batch of {batch_size} and work through it in parts "
            f"with --accumulate {min(-(-batch_size // (fitting * processes)), batch_size // processes)}."
        )
    raise CapsnetError(
        f"Training on {at_once:,} samples at once needs about {_size(fixed + each * at_once)}, "
        f"and {_size(free)} is free on {device}. {remedy}"
    )


def _kept_bytes(loss_of: Callable[[int], Tensor], size: int) -> int:
    kept: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        # The graph holds this function. If that held the graph in turn, neither would ever be freed.
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_of(size)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
