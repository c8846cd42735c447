"""`--devices N`: the same command again, once for each process."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType

from capsnet.errors import CapsnetError

_GRACE_SECONDS = 20


def launch(processes: int, device: str | None, arguments: Sequence[str]) -> int:
    """Start the workers as torchrun would, but pass on their exit status and add no traceback."""
    import torch

    from capsnet.inference.devices import choose_device

    chosen = choose_device(device)
    most = {"cuda": torch.cuda.device_count(), "cpu": 4 * (os.cpu_count() or 1)}.get(chosen.type, 1)
    if not 1 <= processes <= most or ":" in (device or ""):
        raise CapsnetError(f"--devices must be from 1 to {most} on {chosen.type}, with no index in --device.")
    # This process holds the meeting point, so no other can take its port in between.
    meeting = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // processes))} if chosen.type == "cpu" else {}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(meeting.port), "WORLD_SIZE": str(processes)}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "capsnet", *arguments],
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(processes)
    ]

    def pass_on(number: int, frame: FrameType | None) -> None:
        for worker in workers:
            worker.send_signal(signal.SIGTERM)

    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return _wait(workers)
    finally:
        for worker in workers:
            worker.kill()
        for number, handler in before.items():
            signal.signal(number, handler)


def _wait(workers: list[subprocess.Popen[bytes]]) -> int:
    """The first failure's status, once the others have had a moment to finish what they write."""
    while None in (statuses := [worker.poll() for worker in workers]) and not any(statuses):
        time.sleep(0.05)
    failure = next((status for status in statuses if status), 0)
    for worker in workers:
        with suppress(subprocess.TimeoutExpired):
            worker.wait(_GRACE_SECONDS)
    return failure if failure in (0, 2) else 1
