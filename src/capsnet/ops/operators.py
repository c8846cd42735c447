"""When kernels can serve a call, how they are launched, and the check that `auto` runs before it trusts a card's."""

import os
import threading
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.ops.internals import is_transformed

PLAIN_TYPES = (Tensor, torch.nn.Parameter)  # other subclasses, such as distributed tensors, know only torch operations

_HAS_TRITON = find_spec("triton") is not None
_TOLERANCE = 1e-4  # the largest error allowed, as a share of the largest number in a result

Layer = Callable[[dict[str, Tensor]], Tensor]

_passed: set[tuple[torch.device, Hashable, bool]] = set()
_failed: set[torch.device] = set()  # one failure is reason to distrust every variant
_lock = threading.Lock()
_CHECKER = "capsnet check"  # the name of the thread that tries a variant


def define_operator(name: str, schema: str, function: Callable[..., Any], fake: Any) -> Any:
    """Define `torch.ops.capsnet.<name>`. torch's `custom_op` would import the whole compiler when first called."""
    torch.library.define(f"capsnet::{name}", schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(f"capsnet::{name}", "cpu", function)
    torch.library.register_fake(f"capsnet::{name}", fake)
    return getattr(torch.ops.capsnet, name).default


def is_exporting() -> bool:
    """Whether a graph is being recorded for another runtime, which knows only plain torch operations."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_eager(*tensors: Tensor) -> bool:
    """Whether there are numbers to work on now, and nothing that records or transforms the operations."""
    if torch.compiler.is_compiling() or is_exporting() or is_transformed(*tensors):
        return False
    return all(type(x) in PLAIN_TYPES for x in tensors)


def has_cpu_kernels(*tensors: Tensor) -> bool:
    return is_eager(*tensors) and why_no_cpu_kernels(tensors[0]) is None


def cannot_serve(backend: str, reason: str) -> CapsnetError:
    return CapsnetError(f"The {backend!r} back end cannot serve this call: {reason}. Use backend='auto'.")


def why_no_cpu_kernels(x: Tensor) -> str | None:
    if not x.is_cpu:
        return f"it needs tensors on the CPU, and these are on {x.device}"
    if is_exporting():
        return "its kernels cannot be exported"
    return None


def why_no_triton(x: Tensor, dtype: torch.dtype) -> str | None:
    if not (x.is_cuda or (x.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")):
        return f"it needs tensors on an NVIDIA GPU, and these are on {x.device}"
    if not _HAS_TRITON:
        return "it needs the triton package, which is not installed"
    if x.is_cuda and torch.version.hip is not None:
        return "it needs an NVIDIA GPU, and this is AMD's"
    if x.is_cuda and torch.cuda.get_device_capability(x.device) < (8, 0):
        return f"it needs compute capability 8.0 or more, and this card is a {torch.cuda.get_device_name(x.device)}"
    if dtype != torch.float32:
        return f"it computes in float32, and these tensors are {dtype}"
    return None


def launch(kernel: Any, programs: int, place: Tensor, *arguments: object, warps: int, stages: int) -> None:
    """Launch a Triton kernel on the card that `place` is on."""
    from triton.errors import TritonError

    try:
        with torch.cuda.device_of(place):  # Triton launches on the current card, wherever the tensors are
            kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=True)
    except TritonError as error:
        raise cannot_serve("triton", f"its kernel {kernel.__name__} cannot be built for this card ({error})") from error


class Trial(NamedTuple):
    """A small layer, by the kernels and by the reference, and the shapes of its operands."""

    ours: Layer
    exact: Layer
    shapes: dict[str, tuple[int, ...]]


def verified(variant: Hashable, trial: Trial, *operands: Tensor | None) -> bool:
    """Whether this variant of the kernels gives the reference's results where the operands are. It is tried once."""
    if threading.current_thread().name.startswith(_CHECKER):  # another variant's trial, which holds the lock
        return False
    tensors = [x for x in operands if x is not None]
    device, gradients = tensors[0].device, torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    # A check has to wait for its result, which a graph cannot do.
    can_wait = not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    with _lock:
        if can_wait and device not in _failed and (device, variant, gradients) not in _passed:
            _check(variant, trial, device, gradients)
    return device not in _failed and (device, variant, gradients) in _passed


def _check(variant: Hashable, trial: Trial, device: torch.device, gradients: bool) -> None:
    # A new thread is free of the caller's modes: no_grad, autocast, torch.func, checkpointing's hooks and the rest.
    with ThreadPoolExecutor(1, _CHECKER) as thread:
        try:
            fault = thread.submit(_find_fault, trial, device, gradients).result()
        except torch.OutOfMemoryError:
            raise  # which says nothing about the kernels
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
    if fault is None:
        _passed.update({(device, variant, gradients), (device, variant, False)})
        return
    _failed.add(device)
    warnings.warn(
        f"capsnet's Triton kernels failed their check on {device}, so routing there takes slower "
        f"plain PyTorch. Name another back end, such as backend='reference', to skip the check. The fault: {fault}",
        RuntimeWarning,
        stacklevel=1,
    )


def _find_fault(trial: Trial, device: torch.device, gradients: bool) -> str | None:
    """Where the kernels depart from the reference in float64. No global random state is used."""

    def results(layer: Layer, dtype: torch.dtype) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(0)

        def normal(shape: tuple[int, ...]) -> Tensor:
            return 0.4 * torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

        operands = {name: normal(shape).requires_grad_(gradients) for name, shape in trial.shapes.items()}
        parents = layer(operands)
        if not gradients:
            return {"result": parents}
        # Autograd's thread for this card may be the very one that waits for the check.
        with torch.autograd.set_multithreading_enabled(False):
            grads = torch.autograd.grad(parents, list(operands.values()), normal(parents.shape))
        return {"result": parents.detach()} | {f"gradient of {k}": x for k, x in zip(operands, grads, strict=True)}

    expected = results(trial.exact, torch.float64)
    for name, found in results(trial.ours, torch.float32).items():
        error = float((found - expected[name]).abs().max() / expected[name].abs().max())
        if not error <= _TOLERANCE:  # also if it is NaN
            return f"the {name} is off by {error:.1e} of its size."
    return None
