"""Making requests ahead of their use, on threads: as many as keep the reader from waiting."""

from __future__ import annotations

import atexit
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

AHEAD_BYTES = 64 * 2**20
"""What all the readers of a process may hold between them, beyond the piece that each is on."""
MAX_AHEAD = 32
_IDLE_S = 5.0
_EXIT_S = 2.0


class _Threads:
    """One for each request in flight, so a request that makes others never waits for a thread."""

    def __init__(self) -> None:
        self.readers: set[object] = set()
        self.closing = threading.Event()
        self._busy: set[Future[Any]] = set()
        self._work: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        try:
            if not self._idle.acquire(blocking=False):
                threading.Thread(target=self._serve, name="mdpipe-fetch", daemon=True).start()
                _waits_at_exit()
        except RuntimeError:  # the limit on processes counts threads
            self._run(future, call)
        else:
            self._work.put((future, call))
        return future

    def _run(self, future: Future[T], call: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            self._busy.add(future)
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            self._busy.discard(future)

    def _serve(self) -> None:
        while True:
            try:
                self._run(*self._work.get(timeout=_IDLE_S))
                self._idle.release()
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return

    def close(self) -> None:
        """A thread that is inside pyarrow when the interpreter ends can abort the process."""
        self.closing.set()
        deadline = time.monotonic() + _EXIT_S
        while self._busy and time.monotonic() < deadline:
            time.sleep(0.005)


threads = _Threads()
os.register_at_fork(after_in_child=threads.__init__)  # type: ignore[misc]


def _waits_at_exit() -> None:
    """Last, so that it runs before the handlers of the clients."""
    atexit.unregister(threads.close)
    atexit.register(threads.close)


def share_bytes() -> int:
    return AHEAD_BYTES // max(1, len(threads.readers))


def overlapped(calls: Iterable[tuple[int, Callable[[], T]]], first: int = 4) -> Generator[T, None, None]:
    """The result of each (bytes, call), in order.

    `first` calls are in flight at the start, and twice as many each time that the reader has to wait.
    """
    remaining = iter(calls)
    pending: deque[tuple[int, Future[T]]] = deque()
    depth, held, reader, readers = first, 0, object(), threads.readers
    readers.add(reader)
    try:
        coming = next(remaining, None)
        while pending or coming:
            if coming and not pending and (depth == 1 or coming[0] > share_bytes()):
                depth *= 2 if depth < MAX_AHEAD else 1
                yield coming[1]()
                coming = next(remaining, None)
                continue
            while coming and len(pending) < depth and (not pending or held + coming[0] <= share_bytes()):
                pending.append((coming[0], threads.submit(coming[1])))
                held += coming[0]
                coming = next(remaining, None)
            if not pending[0][1].done():
                depth = min(2 * depth, MAX_AHEAD)
            held -= pending[0][0]
            yield pending.popleft()[1].result()
    finally:
        readers.discard(reader)
        for _, future in pending:
            future.cancel()


def each(call: Callable[[Any], T], items: Iterable[Any]) -> Generator[T, None, None]:
    """`map`, for small requests."""
    return overlapped(((0, partial(call, item)) for item in items), MAX_AHEAD)
