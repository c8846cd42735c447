"""Convolution of signals, images and volumes, with faster paths on a CPU."""

from capsnet.ops.convolution.dispatch import convolution

__all__ = ["convolution"]
