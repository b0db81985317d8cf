"""Chunks on their way between machines: the record batches that a slot would hold, each in its own array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mdpipe._shm.arrow import Memory
from mdpipe._shm.objects import ALIGNMENT
from mdpipe._shm.row_batch import Extent, RowBatch, Stored
from mdpipe._shm.writer import Published, SlotWriter, open_row_batch

_TAIL_BYTES = 2 * ALIGNMENT  # a record batch's padding and end marker


class WireChunk(NamedTuple):
    rows: int
    nbytes: int
    body: bytes
    batches: dict[Extent, Memory]

    def open(self) -> RowBatch:
        """Its columns are views, and refer to no slot, so that they can be packed again."""
        row_batch = open_row_batch(self.body, self.batches.__getitem__)
        return RowBatch.of(row_batch.keys(), row_batch.names, row_batch.columns())

    def unload(self, writer: SlotWriter) -> Published:
        """Copy the record batches, as they are, into a slot."""
        row_batch = open_row_batch(self.body, self.batches.__getitem__)
        places = {extent: writer.copy_in(memory) for extent, memory in self.batches.items()}

        def moved(part: Stored) -> Stored:
            extent, offset = places[part.extent]
            return part._replace(extent=extent, body=offset + part.body)

        row_batch.parts = [moved(part) for part in row_batch.parts if isinstance(part, Stored)]
        return writer.publish(row_batch)


class Packer:
    """One task's results. What is computed into an array from `allocate` is not copied to be packed."""

    def __init__(self) -> None:
        arrays: dict[Extent, Memory] = {}

        def make(size: int) -> Extent:
            memory = np.empty(size + ALIGNMENT, np.uint8)
            start, extent = -memory.ctypes.data % ALIGNMENT, (len(arrays), size)
            arrays[extent] = memory[start : start + size]
            return extent

        self._arrays = arrays
        self._writer = SlotWriter(arrays.__getitem__, None, make)
        self.allocate = self._writer.allocate

    def pack(self, row_batches: Sequence[RowBatch]) -> list[WireChunk]:
        # In reverse: packing the first rows of an array in place writes an end marker over the next row.
        return [self._pack(row_batch) for row_batch in reversed(row_batches)][::-1]

    def _pack(self, row_batch: RowBatch) -> WireChunk:
        rows, nbytes, _, body = self._writer.publish(row_batch)
        batches = {
            part.extent: self._arrays[part.extent][: part.body + rows * (part.row_bytes + 1) + _TAIL_BYTES]
            for part in open_row_batch(body, self._arrays.__getitem__).parts
            if isinstance(part, Stored)
        }
        return WireChunk(rows, nbytes, body, batches)
