"""The choice of device."""

import os

import torch

from capsnet.errors import CapsnetError


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, checked. "auto" is this process's CUDA GPU if there is one, else the CPU."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0].rstrip(".")
        raise CapsnetError(f"The device {str(name)!r} cannot be used: {reason}. Use --device cpu, or auto.") from None
    return device
