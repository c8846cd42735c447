"""Routing rules: how children share themselves out between parents."""

from capsnet.ops import Votes
from capsnet.routing.dynamic import DynamicRouting
from capsnet.routing.registry import list_routings, register_routing
from capsnet.routing.rule import LayerShape, Routed, Routing

__all__ = [
    "DynamicRouting",
    "LayerShape",
    "Routed",
    "Routing",
    "Votes",
    "list_routings",
    "register_routing",
]
