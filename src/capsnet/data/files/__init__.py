"""Readers for one sample."""

from typing import Any

from capsnet.data.raw import Header, Raw
from capsnet.data.store import Array


def probe(item: Any) -> Header | None:
    return None


def read(item: Any) -> Raw | Array:
    return item
