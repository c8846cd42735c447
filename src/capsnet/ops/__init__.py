"""Tensor functions, each with a short reference and its fast back ends."""

from capsnet.ops.dynamic import dynamic_routing
from capsnet.ops.squash import squash
from capsnet.ops.votes import Votes

__all__ = ["Votes", "dynamic_routing", "squash"]
