"""A remote object as a seekable file, which reads further ahead the longer it is read in order."""

from __future__ import annotations

import io
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

from mdpipe._readers.remote.overlap import overlapped, share_bytes

FIRST_BYTES = 2**16
_NEAR_BYTES = 2**20  # Reading through a gap this small costs less than a new request.
_SMALL_BYTES, _LARGE_BYTES = 2**20, 2**22


class Stream(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int, stop: int | None) -> None:
        """With a `stop`, the caller means to read up to it, so the first request is already large."""
        self._read, self._size, self._stop = read, size, stop
        self._position = self._start = 0  # the caller's, and that of the piece
        self._piece = b""
        self._pieces: Generator[bytes, None, None] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise ValueError(f"negative seek position {position}")
        self._position = position
        return position

    def close(self) -> None:
        self._drop()
        super().close()

    def _drop(self) -> None:
        if self._pieces is not None:
            self._pieces.close()
        self._pieces, self._piece = None, b""

    def _begin(self, wanted: int) -> None:
        self._drop()
        self._start, stop, first = self._position, self._size, 1
        if self._stop is not None and self._position < self._stop:
            stop, wanted, first = min(self._stop, stop), _LARGE_BYTES, 2
        self._pieces = overlapped(_requests(self._read, self._position, stop, wanted), first)

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size or not len(buffer):
            return 0
        if not self._start <= self._position <= self._start + len(self._piece) + _NEAR_BYTES * bool(self._piece):
            self._drop()
        while not self._start <= self._position < self._start + len(self._piece):
            self._start += len(self._piece)
            self._piece = b""
            self._piece = next(self._pieces, b"") if self._pieces else b""
            if not self._piece:
                self._begin(len(buffer))
        offset = self._position - self._start
        part = memoryview(self._piece)[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def readall(self) -> bytes:
        start, self._position = self._position, max(self._position, self._size)
        return self._read(start, self._size)


def _requests(
    read: Callable[[int, int], bytes], start: int, stop: int, size: int
) -> Iterator[tuple[int, Callable[[], bytes]]]:
    while start < stop:
        size = max(FIRST_BYTES, min(size, _LARGE_BYTES, max(_SMALL_BYTES, share_bytes() // 2)))
        end = stop if stop - start < 1.25 * size else start + size
        yield end - start, partial(read, start, end)
        start, size = end, 8 * size
