"""Modules: primary capsules, capsule layers, decoders and losses."""

from capsnet.nn.convolution import Convolution
from capsnet.nn.decoder import MaskedDecoder
from capsnet.nn.linear import CapsuleLinear, Trace
from capsnet.nn.losses import CapsuleLoss, margin_loss
from capsnet.nn.output import CapsuleOutput
from capsnet.nn.primary import PrimaryCapsules

__all__ = [
    "CapsuleLinear",
    "CapsuleLoss",
    "CapsuleOutput",
    "Convolution",
    "MaskedDecoder",
    "PrimaryCapsules",
    "Trace",
    "margin_loss",
]
