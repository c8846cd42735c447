"""Capsule networks for PyTorch."""

from capsnet.errors import CapsnetError

__all__ = ["CapsnetError"]
