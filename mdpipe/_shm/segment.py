"""The shared file that holds all of a pipeline's rings. It has no name, so it cannot be left behind.

It begins with the status table, in which each worker has a cell of 64 bytes that shows the row it is on.
Slots follow. Linux uses a memfd, which a small /dev/shm does not limit. Elsewhere it is an unlinked
temporary file whose slots are written out before use, so that a full disk is an error and not a SIGBUS.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import io
import mmap
import os
import struct
import sys

CELL_BYTES = 64
CELLS = 4096
TRAINER_CELL = 0
ROW_KEY, ROW_INDEX, QUEUED = range(3)  # the fields of a worker's cell; for the last, see `worker/shared.py`
WAITED_NS, WAITING_SINCE_NS, STEPS = range(3)  # the fields of the trainer's
REVOKED = 3  # its fourth, which the supervisor writes: a generation whose deliveries it has taken back
STATUS_TABLE_BYTES = CELL_BYTES * CELLS
CACHE_OFFSET = 1 << 46  # far past any slot: the tuner's cache of decoded images, where there is one
BUCKET_BYTES = 64  # in that cache's table

libc = ctypes.CDLL(None, use_errno=True)
# Not os.memfd_create: a Python that was built against an old libc, such as conda-forge's, lacks it.
HAS_MEMFD = hasattr(libc, "memfd_create")
_MFD_CLOEXEC = 1
_PUNCH_KEEPING_SIZE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_F_PUNCHHOLE = 99  # macOS


class File:
    """A file that only its owner's processes can reach. It is closed when it is dropped."""

    __slots__ = ("__del__", "close", "fd")

    def __init__(self, name: str, portable: bool) -> None:
        if portable or not HAS_MEMFD:
            import tempfile

            with tempfile.TemporaryFile(prefix=name) as file:
                self.fd = os.dup(file.fileno())
        else:
            self.fd = libc.memfd_create(name.encode(), _MFD_CLOEXEC)
            if self.fd < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # A built-in, because a Ctrl-C that arrives inside a __del__ written in Python is lost.
        self.__del__ = self.close = io.FileIO(self.fd).close
        os.fchmod(self.fd, 0o600)


def create(portable: bool) -> File:
    file = File("mdpipe-rings", portable)
    reserve(file.fd, 0, STATUS_TABLE_BYTES, portable)
    return file


def reserve(fd: int, offset: int, size: int, portable: bool) -> None:
    if portable or not HAS_MEMFD:
        zeros = memoryview(bytes(min(size, 1 << 20)))
        end = offset + size
        while offset < end:
            offset += os.pwrite(fd, zeros[: end - offset], offset)
    elif os.fstat(fd).st_size < offset + size:
        os.ftruncate(fd, offset + size)


def punch(fd: int, offset: int, size: int) -> None:
    """Give pages back to the OS. A file system that cannot do so keeps them for reuse."""
    if sys.platform == "linux":
        libc.fallocate(fd, _PUNCH_KEEPING_SIZE, ctypes.c_int64(offset), ctypes.c_int64(size))
    else:
        try:
            fcntl.fcntl(fd, _F_PUNCHHOLE, struct.pack("IIqq", 0, 0, offset, size))
        except OSError:
            pass


def drop_cache(fd: int) -> None:
    """A batch that outlives its pipeline keeps the file, and must not keep the cache."""
    if os.fstat(fd).st_size > CACHE_OFFSET:
        os.ftruncate(fd, CACHE_OFFSET)


def is_punched(fd: int, offset: int, size: int) -> bool:
    """Whether none of the range has pages. False where the file system does not tell."""
    try:
        return os.lseek(fd, offset, os.SEEK_DATA) >= offset + size
    except OSError as error:
        return error.errno == errno.ENXIO  # there is no data from here to the end


def open_status(fd: int, cell: int) -> memoryview:
    """The fields of one cell, to write to."""
    cells = memoryview(mmap.mmap(fd, STATUS_TABLE_BYTES))[cell * CELL_BYTES : cell * CELL_BYTES + 32].cast(
        "Q"
    )
    cells[ROW_KEY] = cells[QUEUED] = 0
    return cells


def revoke(fd: int, generation: int) -> None:
    os.pwrite(fd, struct.pack("Q", generation), TRAINER_CELL * CELL_BYTES + 8 * REVOKED)


def read_status(fd: int, cell: int) -> tuple[int, ...]:
    return struct.unpack("3Q", os.pread(fd, 24, cell * CELL_BYTES))
