"""What the readers refuse, and how much they hold in memory."""

import os
from contextlib import suppress
from pathlib import Path

from capsnet.data.options import DataOptions
from capsnet.errors import CapsnetError

GIGABYTE = 10**9
MAX_PIXELS = 80_000_000  # in one picture file
MAX_VOXELS = 600_000_000  # in one volume file
MAX_INPUT_VALUES = 2**26  # in one sample as the model sees it
MAX_ARCHIVE_MEMBERS = 5_000_000
CHUNK_BYTES = 4 * 2**20


def memory_budget(options: DataOptions) -> int:
    """The bytes of one array that may stay in memory. Training holds a few copies, hence the eighth."""
    if options.memory_limit is not None:
        return int(options.memory_limit * GIGABYTE)
    budgets = [2 * GIGABYTE]
    with suppress(AttributeError, ValueError, OSError):
        budgets.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 8)
    with suppress(ValueError, OSError):
        budgets.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) // 8)
    return min(budgets)


def check_unpacked_size(name: object, size: int, options: DataOptions) -> None:
    if size > options.unpack_limit * GIGABYTE:
        raise CapsnetError(
            f"{name} unpacks to at least {size / GIGABYTE:,.3g} GB, and the limit is {options.unpack_limit:g} GB. "
            "If that size is right, raise --unpack-limit."
        )
