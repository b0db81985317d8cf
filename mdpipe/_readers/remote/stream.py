"""A remote object as a seekable file, which reads further ahead the longer it is read in order."""

from __future__ import annotations

import bisect
import io
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any

from mdpipe._readers.remote.overlap import MAX_AHEAD, overlapped, share_bytes

FIRST_BYTES = 2**16
_NEAR_BYTES = 2**20  # Reading through a gap this small costs less than a new request.
_SMALL_BYTES, _LARGE_BYTES = 2**20, 2**22


class _Seekable(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise ValueError(f"negative seek position {position}")
        self._position = position
        return position


class Stream(_Seekable):
    def __init__(self, read: Callable[[int, int], bytes], size: int, stop: int | None) -> None:
        """With a `stop`, the caller means to read up to it, so the first request is already large."""
        super().__init__(read, size)
        self._stop = stop
        self._start, self._piece = 0, b""
        self._pieces: Generator[bytes, None, None] | None = None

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
        if (
            not self._start
            <= self._position
            <= self._start + len(self._piece) + _NEAR_BYTES * bool(self._piece)
        ):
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


class Spans(_Seekable):
    """For a reader that takes turns among known spans, as among a row group's columns. Each read is full."""

    def __init__(
        self, read: Callable[[int, int], bytes], size: int, spans: Iterable[tuple[int, int]]
    ) -> None:
        super().__init__(read, size)
        joined: list[tuple[int, int]] = []
        for start, stop in sorted((max(0, start), min(stop, size)) for start, stop in spans):
            if joined and start <= joined[-1][1] + FIRST_BYTES and stop - joined[-1][0] <= 2 * _LARGE_BYTES:
                joined[-1] = joined[-1][0], max(stop, joined[-1][1])
            else:
                joined.append((start, stop))
        small = [(start, stop) for start, stop in joined if stop - start <= 2 * _LARGE_BYTES]
        fetched = overlapped(((stop - start, partial(read, start, stop)) for start, stop in small), MAX_AHEAD)
        held = dict(zip(small, fetched))
        self._starts = [start for start, _ in joined]
        self._parts = [
            (span[1], held[span] if span in held else Stream(read, size, span[1])) for span in joined
        ]

    def close(self) -> None:
        for _, part in vars(self).pop("_parts", ()):
            if isinstance(part, Stream):
                part.close()
        super().close()

    def read(self, size: int | None = -1) -> bytes:
        end = self._size if size is None or size < 0 else min(self._position + size, self._size)
        pieces = []
        while (at := self._position) < end:
            following = bisect.bisect_right(self._starts, at)
            stop, part = self._parts[following - 1] if following else (0, b"")
            if at >= stop:
                pieces.append(self._read(at, min([end, *self._starts[following : following + 1]])))
            elif isinstance(part, Stream):
                part.seek(at)
                pieces.append(part.read(min(end, stop) - at) or b"")
            else:
                pieces.append(part[at - self._starts[following - 1] : end - self._starts[following - 1]])
            self._position += len(pieces[-1])
        return b"".join(pieces)


def _requests(
    read: Callable[[int, int], bytes], start: int, stop: int, size: int
) -> Iterator[tuple[int, Callable[[], bytes]]]:
    while start < stop:
        size = max(FIRST_BYTES, min(size, _LARGE_BYTES, max(_SMALL_BYTES, share_bytes() // 2)))
        end = stop if stop - start < 1.25 * size else start + size
        yield end - start, partial(read, start, end)
        start, size = end, 8 * size
