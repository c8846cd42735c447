"""Answering several images side by side, each on its share of the cores.

A small network keeps one core busy, and several only partly: between its convolutions lie hundreds of short operations.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Self, TypeVar

import torch

_MOST = 4  # more would wait for Python's lock

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Workers:
    """Threads that share torch's cores while the context lasts. `device` is where their model is.

    They work `most` items ahead, by default one for each thread, since an item may hold many frames.
    """

    def __init__(self, device: torch.device, most: int | None = None) -> None:
        self.threads, self.is_used = torch.get_num_threads(), False
        self.most = most or min(_MOST, self.threads)
        count = min(self.most, self.threads) if device.type == "cpu" else 1
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.pool = ThreadPoolExecutor(count, initializer=self._start, initargs=(self.threads // count,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.shutdown(cancel_futures=True)
        if self.is_used:
            torch.set_num_threads(self.threads)  # which is also what later threads start with

    def run(self, function: Callable[[], Answer]) -> Answer:
        return self.pool.submit(function).result()

    def map(self, function: Callable[[Item], Answer], items: Iterable[Item]) -> Iterator[Answer]:
        """In order. An item is drawn just after the answer `most` + 1 places before it is used."""
        items, coming = iter(items), deque[Future[Answer]]()
        if len(first := deque(islice(items, 2))) < 2:  # one image by itself gets all the cores
            yield from map(function, first)
            return
        for item in chain((first.popleft() for _ in range(2)), items):  # popped, so that they can be freed
            coming.append(self.pool.submit(function, item))
            if len(coming) > self.most:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()

    def _start(self, threads: int) -> None:
        self.is_used = True
        torch.get_num_threads()  # a thread's first call takes the shared number, and would undo the next line
        torch.set_num_threads(threads)
        if self.stream is not None:  # or it could read weights that the caller's stream is still writing
            torch.cuda.set_stream(self.stream)
