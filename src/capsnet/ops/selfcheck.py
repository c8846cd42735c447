"""The check that `auto` runs on a card before it uses Triton kernels there. Each family brings a layer to try."""

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

# The largest error allowed, as a share of the largest number in a result: with exact products, and with TF32.
TOLERANCE = {True: 1e-4, False: 2e-2}

Layer = Callable[[dict[str, Tensor]], Tensor]

_passed: set[Any] = set()
_failed: set[str] = set()  # devices: one failure is reason to distrust every variant
_lock = threading.Lock()


def verified(variant: Any, x: Tensor, find_fault: Callable[[], str | None]) -> bool:
    """Look for a fault once for each variant, a named tuple with `device` and `gradients`. `x` is on that device."""
    if variant.device in _failed:
        return False
    if variant in _passed:
        return True
    if torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False  # a check has to wait for its result, which a graph cannot do
    with _lock:
        if variant.device not in _failed and variant not in _passed:
            _check(variant, find_fault)
    return variant in _passed


def _check(variant: Any, find_fault: Callable[[], str | None]) -> None:
    # A new thread is free of the caller's modes: no_grad, autocast, torch.func, checkpointing's hooks and the rest.
    with ThreadPoolExecutor(1) as thread:
        try:
            fault = thread.submit(find_fault).result()
        except torch.OutOfMemoryError:
            raise  # which says nothing about the kernels
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
    if fault is None:
        _passed.update({variant, variant._replace(gradients=False)})
        return
    _failed.add(variant.device)
    warnings.warn(
        f"capsnet's Triton kernels failed their check on {variant.device}, so routing there takes slower "
        f"plain PyTorch. Name another back end, such as backend='factored', to skip the check. The fault: {fault}",
        RuntimeWarning,
        stacklevel=1,
    )


def compare(
    ours: Layer, exact: Layer, operands: dict[str, Tensor], upstream: Tensor, variant: Any, tolerance: float
) -> str | None:
    """Where `ours` in float32 departs from `exact` in float64: in the result, or in an operand's gradient."""

    def results(layer: Layer, dtype: torch.dtype) -> dict[str, Tensor]:
        given = {name: x.to(variant.device, dtype).requires_grad_(variant.gradients) for name, x in operands.items()}
        parents = layer(given)
        if not variant.gradients:
            return {"result": parents}
        # Autograd's thread for this card may be the very one that waits for the check.
        with torch.autograd.set_multithreading_enabled(False):
            grads = torch.autograd.grad(parents, list(given.values()), upstream.to(parents))
        return {"result": parents.detach()} | {f"gradient of {k}": x for k, x in zip(given, grads, strict=True)}

    expected = results(exact, torch.float64)
    for name, found in results(ours, torch.float32).items():
        error = float((found - expected[name]).abs().max() / expected[name].abs().max())
        if not error <= tolerance:  # also if it is NaN
            return f"the {name} is off by {error:.1e} of its size."
    return None
