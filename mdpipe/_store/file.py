"""The one file that holds a store, in memory or in a folder. It loads no NumPy, for the supervisor's sake.

    header, of one page | the index, which is sparse | blocks, which are only ever appended

Readers take no lock. Writers take turns by a lock of the kernel's, which ends with its holder.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import os
import struct
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from mdpipe._shm import segment

HEADER_BYTES = 4096
BLOCK_ALIGNMENT = 64
_PATIENCE_S = 5.0
_NUMBER = struct.Struct("<Q")
_LIMIT, _GENERATION, _REFUSED, _OWNER, _STAND_IN = range(0, 40, 8)  # the header of a file in memory

_threads = threading.RLock()  # the kernel's lock is the whole process's


def _forget_threads() -> None:
    global _threads
    _threads = threading.RLock()


os.register_at_fork(after_in_child=_forget_threads)


def write_at(fd: int, data: Any, offset: int) -> None:
    left = memoryview(data).cast("B")
    while left:
        written = os.pwrite(fd, left, offset)
        left, offset = left[written:], offset + written


class StoreFile(ABC):
    """A pickled copy opens the same file in another process of this machine."""

    is_trusted = False  # only this job can have written it, so it may hold pickles and needs no checksums
    _file: io.FileIO | None = None
    _patience_s = _PATIENCE_S

    @staticmethod
    def in_memory(limit_bytes: int, portable: bool = False) -> MemoryFile:
        return MemoryFile(limit_bytes, portable)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_file", "_patience_s")}

    @abstractmethod
    def _open(self) -> int: ...

    @abstractmethod
    def room(self) -> int:
        """The bytes that may still be added."""

    @abstractmethod
    def refuse(self, nbytes: int) -> None:
        """Note that there was no room for a row of this size."""

    @abstractmethod
    def is_full(self) -> bool: ...

    def generation(self) -> int:
        """It changes when the rows are dropped."""
        return 0

    def opened(self) -> io.FileIO:
        if self._file is None:
            self._file = io.FileIO(self._open(), "r+")
        return self._file

    @property
    def fd(self) -> int:
        return self.opened().fileno()

    def used_bytes(self) -> int:
        return os.fstat(self.fd).st_blocks * 512

    @contextlib.contextmanager
    def turn(self) -> Iterator[int]:
        """The descriptor, locked. A holder that has been stopped is waited for once, and not again."""
        with _threads:
            fd, pause_s, deadline = self.fd, 1e-4, time.monotonic() + self._patience_s
            while not try_lock(fd, fcntl.LOCK_EX, 0):
                if time.monotonic() >= deadline:
                    self._patience_s = 0.0
                    raise TimeoutError(errno.ETIMEDOUT, "a process that is stopped holds its lock")
                time.sleep(pause_s := min(2 * pause_s, 0.004))
            self._patience_s = _PATIENCE_S
            try:
                yield fd
            finally:
                fcntl.lockf(fd, fcntl.LOCK_UN, 1, 0)

    def append(self, block: Any, earliest: int) -> int | None:
        """Its offset, which is `earliest` or later. None if there is no room."""
        with self.turn() as fd:
            if len(block) > self.room():
                return None
            size = os.fstat(fd).st_size
            offset = -(-max(size, earliest) // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT
            try:
                write_at(fd, block, offset)
            except OSError:
                os.ftruncate(fd, max(size, min(earliest, os.fstat(fd).st_size)))
                raise
            return offset


def try_lock(fd: int, kind: int, byte: int) -> bool:
    try:
        fcntl.lockf(fd, kind | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


class MemoryFile(StoreFile):
    """It lives as long as the object that made it, and the processes that have opened it."""

    is_trusted = True

    def __init__(self, limit_bytes: int, portable: bool = False) -> None:
        if sys.platform == "linux":
            made = segment.File("mdpipe-cache", portable)
            fd = fcntl.fcntl(made.fd, fcntl.F_DUPFD_CLOEXEC, 3)  # not in the place of a closed stdout
            self._path = f"/proc/{os.getpid()}/fd/{fd}"
        else:
            from mdpipe._store.folder import temporary_file

            fd, self._path = temporary_file(self)
        self._file = io.FileIO(fd, "r+")
        self._inode = os.fstat(fd).st_ino
        write_at(fd, bytes(HEADER_BYTES), 0)
        self.set_limit(limit_bytes)

    def _open(self) -> int:
        if os.stat(self._path).st_ino != self._inode:
            raise FileNotFoundError(errno.ENOENT, "the trainer no longer has this cache")
        return os.open(self._path, os.O_RDWR)

    def _get(self, field: int) -> int:
        return int(_NUMBER.unpack(os.pread(self.fd, 8, field))[0])

    def _set(self, field: int, value: int) -> None:
        os.pwrite(self.fd, _NUMBER.pack(value), field)

    def limit(self) -> int:
        return self._get(_LIMIT)

    def set_limit(self, nbytes: int) -> None:
        """What it holds stays, even if that is more."""
        self._set(_LIMIT, max(0, int(nbytes)))

    def used_bytes(self) -> int:
        return max(0, super().used_bytes() - HEADER_BYTES)

    def room(self) -> int:
        return self.limit() - self.used_bytes()

    def refuse(self, nbytes: int) -> None:
        self._set(_REFUSED, nbytes)

    def is_full(self) -> bool:
        return self.room() < max(1, self._get(_REFUSED))

    def generation(self) -> int:
        return self._get(_GENERATION)

    def drop(self) -> None:
        """Give every page back. A reader finds out from `generation`, which changes first."""
        self._set(_GENERATION, self.generation() + 1)
        self._set(_REFUSED, 0)
        pages = -(-os.fstat(self.fd).st_size // HEADER_BYTES)
        segment.punch(self.fd, HEADER_BYTES, pages * HEADER_BYTES)

    def stand_in(self) -> str:
        """The name of the file in a folder that workers use in its place, if there is one."""
        return os.pread(self.fd, 255, _STAND_IN).partition(b"\0")[0].decode()

    def set_stand_in(self, name: str) -> None:
        os.pwrite(self.fd, name.encode() + b"\0", _STAND_IN)

    def take_over(self, owner: int) -> None:
        """Drop the rows if they were kept for another fingerprint."""
        with self.turn():
            if self._get(_OWNER) != owner:
                self.drop()
                self._set(_OWNER, owner)


def total_bytes(files: Iterable[MemoryFile]) -> int:
    """Pipelines that are made from one dataset share its cache, which counts once."""
    total = 0
    for file in {each._inode: each for each in files}.values():
        with contextlib.suppress(OSError):  # the trainer has let go of it
            total += file.used_bytes()
    return total
