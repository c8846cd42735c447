"""Capsule networks for PyTorch.

Names are imported on first use, so that someone who wants only a layer, or only `--help`, pays for nothing else.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from capsnet.errors import CapsnetError

if TYPE_CHECKING:
    from capsnet import models, nn, ops, routing
    from capsnet.models import create_model, list_models, register_model
    from capsnet.routing import list_routings, register_routing

__version__ = "0.1.0"

__all__ = [
    "CapsnetError",
    "create_model",
    "list_models",
    "list_routings",
    "models",
    "nn",
    "ops",
    "register_model",
    "register_routing",
    "routing",
]

_HOMES = {
    "create_model": "models",
    "list_models": "models",
    "register_model": "models",
    "list_routings": "routing",
    "register_routing": "routing",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"capsnet.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"capsnet.{name}")
    raise AttributeError(f"module 'capsnet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
