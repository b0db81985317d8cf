"""Rows with named columns. A column that nobody changes stays where it is, unread.

A row batch is a list of parts and a layout. A part is an Arrow record batch in a slot, or a new column. The
layout maps each column's name to a part and a field of it. Layouts are interned and their changes cached, so
the cost of a hop does not depend on how many columns travel by reference.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdpipe._shm.arrow import Memory, read_column, read_dense, schema_from_wire
from mdpipe._shm.builder import column_of
from mdpipe._shm.columns import Column, Dense
from mdpipe._shm.objects import from_wire, to_wire

Extent = tuple[int, int]  # a slot's offset and size in the segment
Viewer = Callable[[Extent], Memory]
Entry = tuple[str, int, int]  # name, part, field

KEY = "mdpipe.key"
"""The first column of every row batch: uint64 (hash, source's stage, position, index) for each row."""


class Stored(NamedTuple):
    """Where a record batch lies in shared memory."""

    extent: Extent
    body: int  # the offset of its data in the slot
    schema: bytes
    start: int  # the first of its rows that the row batch uses
    batch_axes: tuple[int, ...]  # the sizes of the batches that its rows are grouped into, outermost first
    row_bytes: int

    def from_row(self, row: int) -> Stored:
        extent, body, schema, start, batch_axes, row_bytes = self
        return Stored(extent, body, schema, start + row * math.prod(batch_axes), batch_axes, row_bytes)

    def batched(self, size: int) -> Stored:
        extent, body, schema, start, batch_axes, row_bytes = self
        return Stored(extent, body, schema, start, (size, *batch_axes), row_bytes * size)


Part = Stored | Column


class Layout:
    def __init__(self, entries: tuple[Entry, ...]) -> None:
        self.entries = entries
        self.names = tuple(name for name, _, _ in entries[1:])
        self.places = {name: (part, field) for name, part, field in entries}
        self.wire = to_wire(entries)

    def place(self, name: str) -> tuple[int, int]:
        if name not in self.places:
            raise ValueError(f"there is no column {name!r}; the columns are {list(self.names)}")
        return self.places[name]


layout_of = functools.lru_cache(maxsize=1024)(Layout)


@functools.lru_cache(maxsize=1024)
def layout_from_wire(wire: bytes) -> Layout:
    return layout_of(from_wire(wire))


def _compact(entries: Sequence[Entry]) -> tuple[Layout, tuple[int, ...]]:
    """A layout without the parts that no name uses, and the numbers of the parts that remain."""
    names = [name for name, _, _ in entries]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"there would be two columns named {twice!r}")
    used = sorted({part for _, part, _ in entries})
    number = {part: new for new, part in enumerate(used)}
    return layout_of(tuple((name, number[part], field) for name, part, field in entries)), tuple(used)


def replaced_names(names: Sequence[str], old: Sequence[str], new: Sequence[str]) -> tuple[str, ...]:
    """MindSpore's rule: equal counts replace in place; otherwise the new columns come first."""
    if len(old) == len(new):
        renamed = dict(zip(old, new))
        return tuple(renamed.get(name, name) for name in names)
    return (*new, *(name for name in names if name not in old))


@functools.lru_cache(maxsize=1024)
def _replaced(
    layout: Layout, parts: int, old: tuple[str, ...], new: tuple[str, ...]
) -> tuple[Layout, tuple[int, ...]]:
    entries = {name: (name, part, field) for name, part, field in layout.entries}
    entries |= {name: (name, parts + index, 0) for index, name in enumerate(new)}
    return _compact([entries[name] for name in (KEY, *replaced_names(layout.names, old, new))])


@functools.lru_cache(maxsize=1024)
def _edited(
    layout: Layout, old: tuple[str, ...], new: tuple[str, ...] | None
) -> tuple[Layout, tuple[int, ...]]:
    chosen = [(name, *layout.place(name)) for name in old]
    if new is None:
        return _compact([layout.entries[0], *chosen])
    renamed = dict(zip(old, new))
    return _compact([(renamed.get(name, name), part, field) for name, part, field in layout.entries])


@functools.lru_cache(maxsize=1024)
def _joined(left: Layout, parts: int, right: Layout) -> tuple[Layout, tuple[int, ...]]:
    return _compact(
        [*left.entries, *((name, parts + part, field) for name, part, field in right.entries[1:])]
    )


@functools.lru_cache(maxsize=1024)
def _fresh(names: tuple[str, ...]) -> Layout:
    return _compact([(name, part, 0) for part, name in enumerate((KEY, *names))])[0]


@functools.lru_cache(maxsize=1024)
def _all_dense(layout: Layout, parts: tuple[bytes | bool, ...]) -> bool:
    """Only the fields in use count: a record batch may still hold a ragged column that an op replaced."""
    return all(
        part if isinstance(part, bool) else schema_from_wire(part).fields[field].form == "dense"
        for part, field in ((parts[number], field) for _, number, field in layout.entries)
    )


class RowBatch:
    """One with keys and no other column is a run of holes: bad rows that a later op will replace."""

    __slots__ = ("layout", "parts", "rows", "viewer")

    def __init__(self, rows: int, layout: Layout, parts: list[Part], viewer: Viewer | None = None) -> None:
        self.rows = rows
        self.layout = layout
        self.parts = parts
        self.viewer = viewer

    @classmethod
    def of(cls, keys: NDArray[np.uint64], names: tuple[str, ...], columns: Sequence[Column]) -> RowBatch:
        return cls(len(keys), _fresh(names), [Dense(keys), *columns])

    @property
    def names(self) -> tuple[str, ...]:
        return self.layout.names

    @property
    def nbytes(self) -> int:
        """An estimate, where parts hold other columns too."""
        rows = self.rows
        return sum(
            [rows * part.row_bytes if isinstance(part, Stored) else part.nbytes for part in self.parts]
        )

    def keys(self) -> NDArray[np.uint64]:
        """Shape (rows, 4). A batch has the key of its first row."""
        keys = self.column(KEY).array  # type: ignore[union-attr]
        while keys.ndim > 2:
            keys = keys[:, 0]
        return keys

    def column(self, name: str, viewer: Viewer | None = None) -> Column:
        index, field = self.layout.place(name)
        part = self.parts[index]
        if not isinstance(part, Stored):
            return part
        viewer = viewer or self.viewer
        assert viewer is not None
        extent, body, wire, start, batch_axes, _ = part
        schema = schema_from_wire(wire)
        if schema.fields[field].form == "dense":
            return Dense(read_dense(field, viewer(extent), body, schema, start, (self.rows, *batch_axes)))
        return read_column(viewer(extent), body, schema, field).slice(start, start + self.rows)

    def columns(self) -> list[Column]:
        return [self.column(name) for name in self.layout.names]

    def dense_copies(self) -> list[NDArray[Any]]:
        """Copy every column of a dense row batch out of shared memory. A single row loses its first axis.

        It opens each part once, so with many columns it is much faster than `columns`.
        """
        assert self.viewer is not None
        opened = []
        for part in self.parts:
            assert isinstance(part, Stored)
            rows = part.batch_axes if self.rows == 1 else (self.rows, *part.batch_axes)
            opened.append(
                (self.viewer(part.extent), part.body, schema_from_wire(part.schema), part.start, rows)
            )
        return [read_dense(index, *opened[number]).copy() for _, number, index in self.layout.entries[1:]]

    def slice(self, start: int, stop: int) -> RowBatch:
        if start == 0 and stop == self.rows:
            return self
        parts: list[Part] = [
            part.from_row(start) if isinstance(part, Stored) else part.slice(start, stop)
            for part in self.parts
        ]
        return RowBatch(stop - start, self.layout, parts, self.viewer)

    def take(self, rows: list[int]) -> RowBatch:
        """A copy of some rows."""
        columns: list[Column] = []
        for column in self.columns():
            values = column.values()
            columns.append(
                Dense(values[rows])
                if isinstance(values, np.ndarray)
                else column_of([values[i] for i in rows])
            )
        return RowBatch.of(self.keys()[rows], self.names, columns)

    def is_dense(self) -> bool:
        forms = [part.schema if isinstance(part, Stored) else isinstance(part, Dense) for part in self.parts]
        return _all_dense(self.layout, tuple(forms))

    def batched(self, size: int) -> RowBatch:
        """The same dense rows as batches, without a copy."""
        rows = self.rows // size
        parts: list[Part] = [
            part.batched(size)
            if isinstance(part, Stored)
            else Dense(part.array.reshape(rows, size, *part.array.shape[1:]))  # type: ignore[union-attr]
            for part in self.parts
        ]
        return RowBatch(rows, self.layout, parts, self.viewer)

    def _derive(self, change: tuple[Layout, tuple[int, ...]], parts: Sequence[Part]) -> RowBatch:
        layout, used = change
        return RowBatch(self.rows, layout, [parts[index] for index in used], self.viewer)

    def replace(self, old: tuple[str, ...], new: tuple[str, ...], columns: Sequence[Column]) -> RowBatch:
        return self._derive(_replaced(self.layout, len(self.parts), old, new), [*self.parts, *columns])

    def edit(self, old: tuple[str, ...], new: tuple[str, ...] | None) -> RowBatch:
        return self._derive(_edited(self.layout, old, new), self.parts) if self.names else self

    def join(self, other: RowBatch) -> RowBatch:
        return self._derive(_joined(self.layout, len(self.parts), other.layout), [*self.parts, *other.parts])

    def select(self, start: int, stop: int, edits: Sequence[Any]) -> RowBatch:
        row_batch = self.slice(start, stop)
        for edit in edits:
            row_batch = row_batch.edit(*edit)
        return row_batch


def merge(
    row_batches: Sequence[RowBatch], allocate: Callable[[tuple[int, ...], Any], NDArray[Any]]
) -> RowBatch:
    """A copy of row batches with the same names, as one."""
    columns: list[Column] = []
    for name in row_batches[0].names:
        pieces = [row_batch.column(name) for row_batch in row_batches]
        arrays = [piece.array for piece in pieces if isinstance(piece, Dense)]
        if len(arrays) == len(pieces) and len({(array.dtype, array.shape[1:]) for array in arrays}) == 1:
            target = allocate((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
            columns.append(Dense(np.concatenate(arrays, out=target)))
        else:
            columns.append(column_of([value for piece in pieces for value in piece.views()], own=True))
    return RowBatch.of(
        np.concatenate([row_batch.keys() for row_batch in row_batches]), row_batches[0].names, columns
    )
