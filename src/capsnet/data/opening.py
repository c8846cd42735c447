"""From whatever the user passed to a Source."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from capsnet.data import catalogue, readers
from capsnet.data.objects import read_objects
from capsnet.data.source import Request, Source
from capsnet.errors import CapsnetError


@contextmanager
def open_source(source: Any, request: Request) -> Iterator[tuple[Source, str]]:
    """The source and its origin. Files unpacked from an archive last until the block ends."""
    with ExitStack() as stack:
        try:
            found = _find(source, request, stack)
        except OSError as error:
            raise CapsnetError(f"Cannot read {error.filename or source}: {error.strerror or error}.") from error
        yield found


def _find(source: Any, request: Request, stack: ExitStack) -> tuple[Source, str]:
    if not isinstance(source, str | os.PathLike):
        return read_objects(source)
    if not str(source).strip():
        raise CapsnetError("The data's name is empty. Give a path or a catalogue name.")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    # A folder of the user's own wins over a catalogue name, unless it holds no data (a run folder, say).
    named = isinstance(source, str) and catalogue.knows(source)
    if named and not (path.exists() and readers.recognises(path)):
        return catalogue.read(source, request, stack), source.lower()
    if not path.exists():
        if not (isinstance(source, str) and (supplied := catalogue.supplied_folder(source))):
            raise catalogue.missing(source)
        path = supplied
    path = Path(os.path.abspath(path))  # noqa: PTH100 (a link keeps its name, which may say what it is)
    return readers.read(path, request, stack), str(path)
