"""What the readers refuse, and the room that they may take: in memory, in the cache and in scratch folders."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
from filelock import FileLock
from platformdirs import user_cache_path

from capsnet.data.options import DataOptions
from capsnet.errors import CapsnetError

GIGABYTE = 10**9
MAX_PIXELS = 80_000_000  # in one image file
MAX_VOXELS = 600_000_000  # in one volume file
MAX_INPUT_VALUES = 2**26  # in one sample as the model sees it
MAX_ARCHIVE_MEMBERS = 5_000_000
CHUNK_BYTES = 4 * 2**20
_UNPACKED = "capsnet-unpacked-"


def memory_budget(options: DataOptions) -> int:
    """The bytes of one array that may stay in memory. Training holds a few copies, hence the eighth."""
    if options.memory_limit is not None:
        return int(options.memory_limit * GIGABYTE)
    return min(2 * GIGABYTE, total_memory() // 8)


@cache
def total_memory() -> int:
    """The machine's, or else a container's limit under cgroup v2 or v1."""
    totals = [psutil.virtual_memory().total]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            totals.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(totals)


def check_unpacked_size(name: object, size: int, options: DataOptions) -> None:
    if size > options.unpack_limit * GIGABYTE:
        raise CapsnetError(
            f"{name} unpacks to at least {size / GIGABYTE:,.3g} GB, and the limit is {options.unpack_limit:g} GB. "
            "If that size is right, raise --unpack-limit."
        )


def cache_folder() -> Path:
    chosen = os.environ.get("CAPSNET_CACHE")
    return Path(chosen).expanduser() if chosen else user_cache_path("capsnet", appauthor=False)


def scratch_folder(needed_bytes: int = 0) -> Path:
    """A folder with room for temporary files. The cache comes first because /tmp is often held in memory."""
    folder = cache_folder() / "scratch"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.gettempdir())
    free = shutil.disk_usage(folder).free
    if needed_bytes > free:
        raise CapsnetError(
            f"The data needs {needed_bytes / GIGABYTE:,.1f} GB of scratch space, and {folder} has "
            f"{free / GIGABYTE:,.1f} GB free. Point CAPSNET_CACHE at a larger disk."
        )
    return folder


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A scratch folder for as long as the block runs. Its lock ends with the process, however that ends."""
    clear_leftovers(scratch := scratch_folder())
    with (
        tempfile.TemporaryDirectory(prefix=_UNPACKED, dir=scratch, ignore_cleanup_errors=True) as folder,
        FileLock(Path(folder, "lock"), thread_local=False),
    ):
        Path(folder, "files").mkdir()
        yield Path(folder, "files")


def clear_leftovers(scratch: Path | None = None) -> None:
    """Remove the temporary folders of processes that were killed."""
    for files in (scratch or cache_folder() / "scratch").glob(f"{_UNPACKED}*/files"):
        with suppress(OSError), FileLock(files.with_name("lock"), blocking=False):
            shutil.rmtree(files.parent, ignore_errors=True)
