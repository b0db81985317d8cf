"""Rows by their index in a source, for any number of processes at once.

The index has 16 bytes for each row: where its block lies and its place there, its checksum, and a check of
those together with the index, the salt and the row's stamp. An entry that is torn, damaged or another's is a
miss. It is written after its block. The index is read by system calls, since a map of its holes would be a
SIGBUS on a full tmpfs.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._seeding.draws import combine, scramble
from mdpipe._shm.columns import Column
from mdpipe._store.block import Block, Row, encode
from mdpipe._store.file import BLOCK_ALIGNMENT, HEADER_BYTES, StoreFile, write_at

Ids = NDArray[np.int64]
Stamps = NDArray[np.uint64] | None

MISS, KEPT = 0, 1  # what `find` gives; higher numbers are those that `mark` was given
ENTRY_BYTES = 16
_U = np.uint64
_ROW_BITS = _U(24)  # of a place; the rest is the block's offset in units of its alignment
_ROW_MASK = _U((1 << 24) - 1)
_LOW = _U(0xFFFFFFFF)
_MAX_OPEN_BLOCKS = 4096
_ENTRIES_PER_CALL = 256  # reading this many more costs about as much as another system call


def read_table(fd: int, start: int, ids: Ids) -> NDArray[np.uint64]:
    """Entries of two numbers each. Those past the end of the file are zeros."""
    low, high = int(ids.min()), int(ids.max()) + 1
    if high - low <= _ENTRIES_PER_CALL * len(ids):
        size = ENTRY_BYTES * (high - low)
        data = os.pread(fd, size, start + ENTRY_BYTES * low).ljust(size, b"\0")
        return np.frombuffer(data, "<u8").reshape(-1, 2)[ids - low]
    places = (start + ENTRY_BYTES * ids).tolist()
    data = b"".join([os.pread(fd, ENTRY_BYTES, at).ljust(ENTRY_BYTES, b"\0") for at in places])
    return np.frombuffer(data, "<u8").reshape(-1, 2)


def write_table(fd: int, start: int, ids: Ids, entries: NDArray[np.uint64]) -> None:
    order = np.argsort(ids)
    ids, data = ids[order], entries[order].astype("<u8").tobytes()
    firsts = [0, *(np.flatnonzero(np.diff(ids) != 1) + 1).tolist()]
    for first, stop, at in zip(firsts, [*firsts[1:], len(ids)], (start + ENTRY_BYTES * ids[firsts]).tolist()):
        if os.pwrite(fd, run := data[ENTRY_BYTES * first : ENTRY_BYTES * stop], at) < len(run):
            write_at(fd, run, at)  # which raises the reason


class RowStore:
    """Its ids are in `range(size)`. Rows that were put with another `salt` are misses.

    A row's stamp, if it has one, is a hash of what it was made from. With another stamp it is a miss too.
    """

    def __init__(self, file: StoreFile, size: int, salt: int = 0) -> None:
        self.file = file
        self.size = size
        self.fault: OSError | None = None  # the latest that made a miss, or kept rows from being stored
        self._salt = salt
        self.claims_at = HEADER_BYTES + ENTRY_BYTES * size  # a table as long as the index: see `claims.py`
        self._blocks_at = self.claims_at + ENTRY_BYTES * size
        self._generation = 0
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._mapped: Any = None
        self._blocks: dict[int, Block] = {}

    def __reduce__(self) -> Any:
        return RowStore, (self.file, self.size, self._salt)

    def _checks(self, ids: Ids, places: Any, sums: Any, stamps: Stamps, generation: int) -> Any:
        mixed = scramble(ids.astype(np.uint64) + _U(combine(self._salt, generation)))
        mixed = scramble((mixed if stamps is None else scramble(mixed ^ stamps)) ^ places)
        return scramble(mixed ^ sums) & _LOW

    def _entries(self, ids: Ids, stamps: Stamps) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        """Each row's place, which is 0 for a miss, and its checksum."""
        try:
            self._generation = self.file.generation()
            entries = read_table(self.file.fd, HEADER_BYTES, ids) if len(ids) else np.zeros((0, 2), _U)
        except OSError as error:
            self.fault, entries = error, np.zeros((len(ids), 2), np.uint64)
        places, sums = entries[:, 0], entries[:, 1] >> _U(32)
        if not places.any():
            return places, sums
        is_valid = self._checks(ids, places, sums, stamps, self._generation) == entries[:, 1] & _LOW
        return places * is_valid, sums

    def _enter(self, ids: Ids, places: Any, sums: Any, stamps: Stamps, generation: int) -> None:
        checked = sums << _U(32) | self._checks(ids, places, sums, stamps, generation)
        write_table(self.file.fd, HEADER_BYTES, ids, np.stack([places, checked], 1))

    def find(self, ids: Ids, stamps: Stamps = None) -> NDArray[np.uint8]:
        """MISS, KEPT or a mark for each row. One that is KEPT may still be found damaged by `get`."""
        places, _ = self._entries(ids, stamps)
        return np.where(places >> _ROW_BITS, KEPT, places).astype(np.uint8)

    def count(self) -> int:
        """The rows that have been put, with any salt or stamp."""
        parts = (np.arange(start, min(self.size, start + 2**20)) for start in range(0, self.size, 2**20))
        places = (read_table(self.file.fd, HEADER_BYTES, ids)[:, 0] for ids in parts)
        return sum(int(np.count_nonzero(each >> _ROW_BITS)) for each in places)

    def mark(self, ids: Ids, mark: int, stamps: Stamps = None) -> None:
        """Store a number from 2 to 255 in the place of these rows."""
        try:
            if len(ids) and not self.file.is_full():
                places, sums = np.full(len(ids), mark, np.uint64), np.zeros(len(ids), np.uint64)
                self._enter(ids, places, sums, stamps, self.file.generation())
        except OSError as error:
            self.fault = error

    def put(self, ids: Ids, names: Sequence[str], columns: Sequence[Column], stamps: Stamps = None) -> int:
        """Keep as many rows from the front as there is room for, and return their number."""
        try:
            rows = 0 if self.file.is_full() else min(len(ids), int(_ROW_MASK))
            while rows:
                generation = self.file.generation()
                block = encode(names, [each.slice(0, rows) for each in columns], self.file.is_trusted)
                if (offset := self.file.append(block, self._blocks_at)) is not None:
                    places = np.arange(rows, dtype=np.uint64) + (_U(offset // BLOCK_ALIGNMENT) << _ROW_BITS)
                    sums = np.zeros(rows, np.uint64)
                    if not self.file.is_trusted:
                        sums[:] = list(map(Block(block, 0, False).checksum, range(rows)))
                    self._enter(
                        ids[:rows], places, sums, None if stamps is None else stamps[:rows], generation
                    )
                    return rows
                if rows == 1:
                    self.file.refuse(len(block))
                rows = min(rows - 1, max(1, rows * self.file.room() // len(block)))
        except OSError as error:
            self.fault = error
        return 0

    def get(self, ids: Ids, stamps: Stamps = None, copy: bool = True) -> list[Row | None]:
        """Without `copy`, arrays are read-only views, which are right if `is_current` after their use."""
        places, sums = self._entries(ids, stamps)
        offsets = (places >> _ROW_BITS) * _U(BLOCK_ALIGNMENT)
        try:
            if offsets.any():
                self._map()
                rows = list(self._rows(offsets.tolist(), (places & _ROW_MASK).tolist(), sums.tolist(), copy))
                if self.is_current():
                    return rows
        except OSError as error:
            self.fault = error
        return [None] * len(ids)

    def is_current(self) -> bool:
        """Whether the rows of the last `get` are still there."""
        return self.file.generation() == self._generation

    def _map(self) -> None:
        """Again if the file has grown, and also if it was cut: reading past its end would be a SIGBUS."""
        file = self.file.opened()
        size = os.fstat(file.fileno()).st_size
        if file is not self._mapped or size != len(self._memory):
            self._blocks.clear()
            mapped = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) if size else b""
            self._mapped, self._memory = file, np.frombuffer(mapped, np.uint8)

    def _rows(self, offsets: list[int], rows: list[int], sums: list[int], copy: bool) -> Iterator[Row | None]:
        blocks, is_trusted = self._blocks, self.file.is_trusted
        for offset, row, checksum in zip(offsets, rows, sums):
            found = None
            try:
                if offset:
                    if (block := blocks.get(offset)) is None:
                        if len(blocks) >= _MAX_OPEN_BLOCKS:
                            blocks.clear()
                        block = blocks[offset] = Block(self._memory, offset, is_trusted)
                    if is_trusted or block.checksum(row) == checksum:
                        found = block.row(row, copy)
                    else:
                        del blocks[offset]
            except Exception:  # damaged or dropped
                blocks.pop(offset, None)
            yield found
