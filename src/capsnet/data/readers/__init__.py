"""The registry of data-set formats.

A reader is a module with two functions:

    recognises(path: Path) -> bool                  # quick, and imports nothing heavy
    read(path: Path, request: Request) -> Source

Other packages add theirs under the entry-point group "capsnet.readers", and those are asked first.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Protocol, cast

from capsnet.data.source import Request, Source
from capsnet.errors import CapsnetError

# The first that recognises a path reads it, so the more particular come first.
BUILT_IN = (
    "idx",
    "numpy_files",
)


class Reader(Protocol):
    def recognises(self, path: Path) -> bool: ...

    def read(self, path: Path, request: Request) -> Source: ...


@cache
def _plugins() -> list[Reader]:
    return [point.load() for point in entry_points(group="capsnet.readers")]


def all_readers() -> Iterator[Reader]:
    yield from _plugins()
    for name in BUILT_IN:
        yield cast(Reader, import_module(f"{__name__}.{name}"))


def recognises(path: Path) -> bool:
    return any(reader.recognises(path) for reader in all_readers())


def read(path: Path, request: Request, stack: ExitStack) -> Source:
    for reader in all_readers():
        if reader.recognises(path):
            return reader.read(path, request)
    raise CapsnetError(f"Cannot tell what kind of data {path} is.")
