"""The number format that a run computes in."""

import torch

_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has instructions for it. Without them it is emulated, and slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def choose_precision(name: str | None, device: torch.device) -> torch.dtype:
    """The format by its name. "mixed", which is the default on a GPU, is the fastest that the device has."""
    if name == "mixed" or (name is None and device.type == "cuda"):
        name = "bfloat16" if has_bfloat16(device) else "float16" if device.type == "cuda" else "float32"
    return getattr(torch, _SHORT_NAMES.get(name or "fp32") or str(name))
