"""The trainer's side, run in a loader's environment: `python -m benchmark.consumer MODULE REPLY_FD`.

It reads one JSON command a line, answers each with a line, and takes no batch between commands.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import resource
import sys
import time
import zlib
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from .catalogue import Job
from .usage import cpu_between, cpu_seconds, family, is_supervisor
from .work import Batch

_PAGE_BYTES = 4096


def touch_pages(batch: Batch) -> None:
    for column in batch:
        if column.nbytes > _PAGE_BYTES:
            column.reshape(-1).view(np.uint8)[::_PAGE_BYTES].max()
        else:
            column.item(0)


def _read_all(batch: Batch) -> None:
    for column in batch:
        column.reshape(-1).view(np.uint8).max()


class Consumer:
    def __init__(self, module: str) -> None:
        self._open: Callable[[Job], Generator[Batch, None, None]]
        self._module = importlib.import_module(f"benchmark.loaders.{module}")
        self._open = self._module.batches
        self._batches: Any = None
        self._first: Batch = ()

    def ping(self) -> None:
        """Answered once the loader has been imported."""

    def open(self, **job: str) -> None:
        self.close()
        self._batches = self._open(Job(**job))
        self._first = next(self._batches)

    def save_first(self, path: str) -> None:
        np.savez(path, *self._first)
        self._first = ()

    def consume(self, seconds: float, read_all: bool) -> dict[str, float]:
        """Stops on a delivery, so that back-to-back calls hold whole bursts of a loader that has them."""
        read, batches, clock = _read_all if read_all else touch_pages, self._batches, time.perf_counter
        rows, start = 0, clock()
        while (elapsed := clock() - start) < seconds:
            batch = next(batches)
            read(batch)
            rows += len(batch[0])
        return {"rows": rows, "seconds": elapsed}

    def take(self, count: int) -> float:
        """The seconds for that many batches."""
        start = time.perf_counter()
        for _ in range(count):
            touch_pages(next(self._batches))
        return time.perf_counter() - start

    def digest(self, count: int) -> int:
        """Of every byte of that many batches."""
        found = 0
        for _ in range(count):
            for column in next(self._batches):
                found = zlib.crc32(np.ascontiguousarray(column).data, found)
        return found

    def turn(self, drain_s: float, seconds: float, read_all: bool) -> dict[str, float]:
        pids = family(os.getpid())
        self.consume(drain_s, read_all=False)
        before, waited_s = cpu_seconds(pids), getattr(self._module, "waited_s", None)
        result = self.consume(seconds, read_all)
        after = cpu_seconds(family(os.getpid()))
        if waited_s is not None:
            result["waited_s"] = self._module.waited_s - waited_s
        supervisor = {pid: used for pid, used in after.items() if is_supervisor(pid)}
        return result | {
            "cpu_s": cpu_between(before, after),
            "supervisor_cpu_s": cpu_between(before, supervisor),
        }

    def ready_waits(self, pause_s: float, count: int) -> list[float]:
        """What `next` costs a trainer that is slower than its loader, releasing the last batch included."""
        waits = []
        time.sleep(min(8 * pause_s, 0.3))
        batch = next(self._batches)
        for _ in range(count):
            touch_pages(batch)
            time.sleep(pause_s)
            start = time.perf_counter()
            batch = next(self._batches)
            waits.append(time.perf_counter() - start)
        return waits

    def close(self) -> None:
        self._first = ()
        if self._batches is not None:
            self._batches.close()
            self._batches = None
            gc.collect()


def main(module: str, reply_fd: int) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # for hundreds of workers
    consumer = Consumer(module)
    # Not sys.stdin: a forked worker closes that, and would deadlock on its lock.
    with open(os.dup(0)) as commands, open(reply_fd, "w") as replies:
        for line in commands:
            name, arguments = json.loads(line)
            print(json.dumps(getattr(consumer, name)(**arguments)), file=replies, flush=True)
    consumer.close()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
