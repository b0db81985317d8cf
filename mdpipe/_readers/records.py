"""Records of one size, in a file or in memory, as CIFAR and MNIST store them."""

from __future__ import annotations

import mmap
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers.contract import IndexedReader
from mdpipe._readers.files import DataFile

MAX_UNPACKED_BYTES = 2**30
"""The most that one pickled, compressed or remote CIFAR or MNIST file may hold: these are kept in memory."""


def read_up_to(stream: IO[bytes], size: int) -> bytearray:
    """Read in steps, so that a size from a damaged header allocates nothing."""
    data = bytearray()
    while len(data) < size and (piece := stream.read(min(size - len(data), 2**20))):
        data += piece
    return data


def check_unpacked(name: str, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(f"{name} would take {size} bytes of memory; the limit is {MAX_UNPACKED_BYTES}")


class HeldRecords:
    def __init__(self, name: str, rows: NDArray[np.uint8]) -> None:
        self.name = name
        self.count = len(rows)
        self._rows = rows

    def take(self, key: Any) -> NDArray[np.uint8]:
        result: NDArray[np.uint8] = self._rows[key]
        return result


class MappedRecords:
    """Memory-mapped on first use, which is about seven times as fast as a read call for each row."""

    def __init__(self, file: DataFile, offset: int, count: int, width: int) -> None:
        self.name = file.path
        self.count = count
        self._file, self._offset, self._width = file, offset, width
        self._rows: NDArray[np.uint8] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedRecords, (self._file, self._offset, self.count, self._width)

    def take(self, key: Any) -> NDArray[np.uint8]:
        """A copy of `records[key]`, where `key` is an array of indices, or (indices, byte offset)."""
        self._file.check()  # Touching a page past the end of a shrunken file is SIGBUS.
        if self._rows is None:
            with self._file.open() as file:
                mapping = mmap.mmap(file.fileno(), self._file.size, access=mmap.ACCESS_READ)
            self._rows = np.frombuffer(mapping, np.uint8, offset=self._offset).reshape(-1, self._width)
        result: NDArray[np.uint8] = self._rows[key]
        self._file.check()
        return result


Records = HeldRecords | MappedRecords


def stored_records(file: DataFile, offset: int, count: int, width: int) -> Records:
    """A remote file is fetched once and held, since a request would cost far more than its small row."""
    if not file.remote:
        return MappedRecords(file, offset, count, width)
    check_unpacked(file.path, file.size)
    return HeldRecords(file.path, np.frombuffer(file.read(offset, file.size), np.uint8).reshape(count, width))


class Joined:
    """Several files' records under one numbering."""

    def __init__(self, parts: list[Records], width: int) -> None:
        self._parts = parts
        self._width = width
        self._starts = np.cumsum([0] + [part.count for part in parts])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"a row index is outside 0 to {len(self) - 1}")
        if len(self._parts) == 1:
            return self._parts[0].take(indices)
        owners = self._starts.searchsorted(indices, side="right") - 1
        within = indices - self._starts[owners]
        result = np.empty((len(indices), self._width), np.uint8)
        for number, part in enumerate(self._parts):
            places = (owners == number).nonzero()[0]
            if len(places):
                result[places] = part.take(within[places])
        return result

    def byte_of_each(self, offset: int) -> NDArray[np.uint8]:
        return np.concatenate([part.take((np.arange(part.count), offset)) for part in self._parts])

    def find(self, index: int) -> tuple[str, int]:
        """A record's file, and its number there."""
        owner = int(self._starts.searchsorted(index, side="right")) - 1
        return self._parts[owner].name, index - int(self._starts[owner])


class RecordReader(IndexedReader):
    """A reader with one record a row."""

    _records: Joined
    _fingerprint: str

    def __len__(self) -> int:
        return len(self._records)

    def fingerprint(self) -> str:
        return self._fingerprint

    def locate(self, index: int) -> str:
        return self._records.find(index)[0]
