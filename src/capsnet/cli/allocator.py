"""Memory settings for the command line's own process. The library never changes these."""

import atexit
import ctypes
import gc
import os
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_allocator() -> None:
    """Keep freed memory for the next step. Touching fresh pages is several times slower than copying."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # read when torch first allocates
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):  # only glibc has these
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
            mallopt(_M_TRIM_THRESHOLD, 2**30)


def tune_collector() -> None:
    """Importing torch makes half a million objects that stay. Going through them again and again takes a second."""
    gc.set_threshold(5000, 20, 100)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    if not sys.modules.keys() & {"triton", "onnx"}:  # these would print what was not collected as leaks
        gc.freeze()
