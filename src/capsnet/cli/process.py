"""The command line's own process: its memory settings, the user's files that it runs, and the workers that it starts.

The library does none of this.
"""

import atexit
import ctypes
import gc
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from tempfile import TemporaryDirectory
from traceback import extract_tb

from capsnet.errors import CapsnetError
from capsnet.files import user_path
from capsnet.training.callbacks import stop_requests

imported: list[str] = []  # the files of --import, which the commands that are suggested next need too

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_SAVING_SECONDS = 600  # what stopped workers get to end their step and save


def tune_allocator() -> None:
    """Keep freed memory for the next step. Touching fresh pages is several times slower than copying."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # read when torch first allocates
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):  # only glibc has these
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
            mallopt(_M_TRIM_THRESHOLD, 2**30)
            mallopt(_M_ARENA_MAX, 1)  # a thread's own arena gives memory back regardless


def tune_collector() -> None:
    """Importing torch makes half a million objects that stay. Going through them again and again takes a second."""
    gc.set_threshold(5000, 20, 100)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    if not sys.modules.keys() & {"triton", "onnx"}:  # these would print what was not collected as leaks
        gc.freeze()


def import_file(name: str) -> None:
    """The only way in which a command runs a user's code.

    A rule or a model that the file defines, and does not register, is known by its class's name.
    """
    from capsnet.models import Model
    from capsnet.models.registry import MODELS
    from capsnet.routing import Routing
    from capsnet.routing.registry import RULES

    path = user_path(name, "--import")
    spec = spec_from_file_location(f"imported_{path.stem}", path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise CapsnetError(f"--import is {name}, which is no Python file. Give the path of one that ends in .py.")
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.append(str(path.absolute().parent))  # for the files beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        own = [frame for frame in extract_tb(error.__traceback__) if frame.filename == spec.origin]
        place = f" at line {own[-1].lineno}" if own else ""
        raise CapsnetError(f"{path} failed{place}: {type(error).__name__}: {error}. Mend the file.") from None
    for member in vars(module).values():
        if isinstance(member, type) and member.__module__ == spec.name:
            if issubclass(member, Routing):
                RULES.name_of(member)
            elif issubclass(member, Model):
                MODELS.name_of(member)


def launch(processes: int, device: str | None, arguments: Sequence[str]) -> int:
    """Start the workers with torchrun's process launcher, but pass on their exit status and add no traceback."""
    import torch
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

    from capsnet.inference.devices import choose_device

    chosen = choose_device(device)
    most = {"cuda": torch.cuda.device_count(), "cpu": 4 * (os.cpu_count() or 1)}.get(chosen.type, 1)
    if not 1 <= processes <= most or ":" in (device or ""):
        raise CapsnetError(f"--devices must be from 1 to {most} on {chosen.type}, with no index in --device.")
    # This process holds the store, so no other can take its port in between. Windows builds of torch lack libuv.
    libuv = sys.platform != "win32"
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, use_libuv=libuv)
    shared = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // processes))} if chosen.type == "cpu" else {}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(processes)}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    commands = dict.fromkeys(range(processes), ("-m", "capsnet", *arguments))
    environments = {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in commands}
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the workers say what went wrong
    with TemporaryDirectory() as logs:
        workers = start_processes("capsnet", sys.executable, commands, environments, DefaultLogsSpecs(logs))
        try:
            result = workers.wait(period=0.05)
        except SignalException:
            with stop_requests():  # a second Ctrl-C must not cut the saving short
                workers.close(timeout=_SAVING_SECONDS)
            result = workers.wait()
    assert result is not None
    statuses = {failure.exitcode for failure in result.failures.values()}
    return 2 if 2 in statuses else 1 if statuses else 0
