"""Publishing row batches: new columns go into slots, and the rest are named by where they already are."""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._shm.arrow import Encoded, Memory
from mdpipe._shm.columns import Column, Dense
from mdpipe._shm.objects import aligned
from mdpipe._shm.row_batch import Extent, Layout, RowBatch, Stored, Viewer, layout_from_wire, layout_of

IN_PLACE_BYTES = 64 << 10  # a smaller result is cheaper to copy than to give a record batch of its own
_HEADER_ROOM = 2048

Published = tuple[int, int, tuple[Extent, ...], bytes]  # rows, bytes, slots, body


class SlotWriter:
    """Fills the slot given with a task from the front, and asks for another when that is too small."""

    def __init__(self, writable: Viewer, slot: Extent | None, ask: Callable[[int], Extent]) -> None:
        self.written_bytes = 0
        self._writable = writable
        self._slot = slot
        self._used = 0
        self._ask = ask
        self._in_place: dict[int, tuple[Extent, int]] = {}

    def _reserve(self, header_bytes: int, body_bytes: int) -> tuple[Extent, Memory, int]:
        size = aligned(header_bytes) + aligned(body_bytes) + 64
        if self._slot is None or self._used + size > self._slot[1]:
            self._slot, self._used = self._ask(size), 0
        body = self._used + aligned(header_bytes)
        self._used += size
        self.written_bytes += size
        return self._slot, self._writable(self._slot), body

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """An array to compute into. Its first rows, if they become a column, are not copied."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if not IN_PLACE_BYTES <= nbytes < 2**31 * shape[0]:
            return np.empty(shape, dtype)
        extent, memory, body = self._reserve(_HEADER_ROOM, nbytes)
        array: NDArray[Any] = np.ndarray(shape, dtype, memory, body)
        self._in_place[array.__array_interface__["data"][0]] = extent, body
        return array

    def copy_in(self, encoded: Memory) -> tuple[Extent, int]:
        """Place a record batch that was written elsewhere. Returns its slot, and its offset there."""
        extent, memory, at = self._reserve(0, len(encoded))
        memory[at : at + len(encoded)] = encoded
        return extent, at

    def _claim(self, name: str, column: Column) -> Stored | None:
        """If a column was computed into an array from `allocate`, make it a record batch where it lies."""
        if not isinstance(column, Dense) or column.array.base is None or not column.array.flags.c_contiguous:
            return None
        place = self._in_place.pop(column.array.__array_interface__["data"][0], None)
        if place is None:
            return None
        encoded = Encoded([name], [column])
        if len(encoded.header) > _HEADER_ROOM or encoded.schema.storage[0] == "huge":
            return None
        encoded.write_frame(self._writable(place[0]), place[1])
        return Stored(*place, encoded.schema.wire, 0, (), column.nbytes // len(column))

    def publish(self, row_batch: RowBatch) -> Published:
        parts: list[Stored] = []
        places: list[tuple[int, int]] = []  # for each part, its new number and the shift of its fields
        names: list[str] = []
        columns: list[Column] = []
        for name, part in zip(_part_names(row_batch.layout), row_batch.parts):
            stored = part if isinstance(part, Stored) else self._claim(name, part) if self._in_place else None
            if stored is not None:
                places.append((len(parts), 0))
                parts.append(stored)
            elif not isinstance(part, Stored):
                places.append((-1, len(columns)))
                names.append(name)
                columns.append(part)
        if columns:
            encoded = Encoded(names, columns)
            extent, memory, body = self._reserve(len(encoded.header), encoded.body_bytes)
            encoded.write_body(memory, body)
            encoded.write_frame(memory, body)
            parts.append(
                Stored(extent, body, encoded.schema.wire, 0, (), encoded.body_bytes // row_batch.rows)
            )
        layout = _rewired(row_batch.layout, tuple(places), len(parts) - 1)
        wire = pickle.dumps((row_batch.rows, layout.wire, [tuple(part) for part in parts]))
        nbytes = row_batch.rows * sum([part.row_bytes for part in parts])
        return row_batch.rows, nbytes, tuple({part.extent for part in parts}), wire


@functools.lru_cache(maxsize=1024)
def _part_names(layout: Layout) -> list[str]:
    names = {part: name for name, part, _ in layout.entries}
    return [names[part] for part in range(len(names))]


@functools.lru_cache(maxsize=1024)
def _rewired(layout: Layout, places: tuple[tuple[int, int], ...], last: int) -> Layout:
    numbers = [last if number < 0 else number for number, _ in places]
    return layout_of(
        tuple((name, numbers[part], field + places[part][1]) for name, part, field in layout.entries)
    )


def open_row_batch(body: bytes, viewer: Viewer) -> RowBatch:
    rows, layout, parts = pickle.loads(body)
    return RowBatch(rows, layout_from_wire(layout), [Stored(*part) for part in parts], viewer)
