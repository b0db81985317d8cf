"""Scanning many files at once, and sharing that work with other jobs that want the same files."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mdpipe._readers.files import DataFile

Scan = Callable[[DataFile], Any]

PROCESSES_FROM_BYTES = 2**28  # Less than this is scanned in about the time that a process takes to start.
_MAX_PROCESSES = 8
_THREADS = 16
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from mdpipe._readers.index_build import serve; serve()"


@contextlib.contextmanager
def claimed(path: str, patience_s: float) -> Iterator[bool]:
    """Whether this process got the lock in time. It only saves work: entries are written atomically."""
    with contextlib.ExitStack() as stack:
        deadline, is_mine = time.monotonic() + patience_s, True
        with contextlib.suppress(OSError):  # a folder that is read-only, or has no locks
            lock = stack.enter_context(open(path, "ab"))
            while not (is_mine := _try_lock(lock.fileno())) and time.monotonic() < deadline:
                time.sleep(0.05)
        try:
            yield is_mine
        finally:
            if is_mine:
                with contextlib.suppress(OSError):
                    os.unlink(path)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class _Scanner:
    """A scan in a process of its own, which starts at the first call and ends when its input closes.

    multiprocessing would fork the trainer, or import its main module again.
    """

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._process: Any = None
        self._lock = threading.Lock()
        self._closed = False

    def __call__(self, file: DataFile) -> Any:
        try:
            with self._lock:
                if self._closed:
                    raise EOFError
                if self._process is None:
                    self._start()
                self._send(file)
            found = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise OSError(f"the process that was indexing {file.path} has died") from None
        if isinstance(found, Exception):
            raise found
        return found

    def _start(self) -> None:
        package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, package, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )
        self._send(self._scan)

    def _send(self, value: object) -> None:
        self._process.stdin.write(pickle.dumps(value))
        self._process.stdin.flush()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()


def serve() -> None:
    """The main function of a `_Scanner`'s process. This thread only listens, so it sees the parent die."""

    def answer(file: DataFile) -> None:
        try:
            try:
                found = scan(file)
            except Exception as error:
                found = error
            answers.write(pickle.dumps(found))
            answers.flush()
        except BaseException:
            os._exit(1)

    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    with contextlib.suppress(EOFError):
        scan = pickle.load(sys.stdin.buffer)
        while True:
            threading.Thread(target=answer, args=[pickle.load(sys.stdin.buffer)]).start()
    os._exit(0)


def in_parallel(files: Sequence[DataFile], scan: Scan, work: Callable[[int, Scan, bool], bool]) -> None:
    """Call `work(place, scan, wait)` for each file. If it gives False, call it again later with `wait`.

    Remote files mostly wait, and get threads. Much local data gets processes.
    """
    from mdpipe._util.progress import progress

    total = sum(file.size for file in files)
    apart = len(files) > 1 and total >= PROCESSES_FROM_BYTES and not any(file.remote for file in files)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    scanners = [_Scanner(scan) for _ in range(min(len(files), max(2, cores), _MAX_PROCESSES) * apart)]
    waiting: queue.SimpleQueue[tuple[int, bool]] = queue.SimpleQueue()
    results: queue.SimpleQueue[int | BaseException] = queue.SimpleQueue()
    stop = threading.Event()

    def run(scan: Scan) -> None:
        try:
            while not stop.is_set():
                place, wait = waiting.get_nowait()
                if work(place, scan, wait):
                    results.put(files[place].size)
                else:
                    waiting.put((place, True))
        except queue.Empty:
            pass
        except BaseException as error:
            results.put(error)

    for place in range(len(files)):
        waiting.put((place, False))
    # Daemons, so that Ctrl-C need not wait for the end of a large file.
    scans: Sequence[Scan] = scanners or [scan] * min(len(files), _THREADS)
    threads = [threading.Thread(target=run, args=[each], name="mdpipe-index", daemon=True) for each in scans]
    try:
        with progress(f"indexing {len(files)} files", total, "B") as bar:
            for thread in threads:
                thread.start()
            for _ in files:
                if isinstance(result := results.get(), BaseException):
                    raise result
                bar.update(result)
        for thread in threads:
            thread.join()
    finally:
        stop.set()
        for scanner in scanners:
            scanner.close()
