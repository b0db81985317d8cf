"""How rows travel from a source to its cache, where most need no work and so have no values.

Such a row keeps its place, so that order, draws and journals are those of the pipeline with no cache. Its key
carries its fate, as the store gave it, and its file's stamp. Among rows with values it has blank ones.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._ops.keys import HASH, SOURCE, STAGE_MASK
from mdpipe._shm.builder import column_of
from mdpipe._shm.columns import Allocate, Blobs, Column, Dense, Ragged, offsets_of
from mdpipe._shm.row_batch import KEY, RowBatch
from mdpipe._store.block import Row

Keys = NDArray[np.uint64]
Fates = NDArray[np.uint8]

_FATE_SHIFT, _STAMP_SHIFT = np.uint64(16), np.uint64(24)
_BLANKS = {"text": "", "bytes": b"", "object": None}


def fates_of(keys: Keys) -> Fates:
    return (keys[:, SOURCE] >> _FATE_SHIFT).astype(np.uint8)


def stamps_of(keys: Keys) -> NDArray[np.uint64]:
    return keys[:, SOURCE] >> _STAMP_SHIFT


def tagged(keys: Keys, fates: Any = 0, stamps: Any = 0) -> Keys:
    """By default, the keys as they are with no cache."""
    tags = np.asarray(fates, np.uint64) << _FATE_SHIFT | np.asarray(stamps, np.uint64) << _STAMP_SHIFT
    keys = keys.copy()
    keys[:, SOURCE] = keys[:, SOURCE] & np.uint64(STAGE_MASK) | tags
    return keys


def with_keys(row_batch: RowBatch, keys: Keys) -> RowBatch:
    return row_batch.replace((KEY,), (KEY,), [Dense(keys)])


def keys_of(row_batches: Sequence[RowBatch]) -> Keys:
    return np.concatenate([np.empty((0, 4), np.uint64), *(each.keys() for each in row_batches)])


def chosen(row_batches: Sequence[RowBatch], wanted: NDArray[np.bool_]) -> Iterator[RowBatch]:
    """The rows that are wanted. Those past the end of `wanted` are not."""
    start = 0
    for row_batch in row_batches:
        rows = np.flatnonzero(wanted[start : start + row_batch.rows]).tolist()
        start += row_batch.rows
        if rows and rows[-1] - rows[0] == len(rows) - 1:
            yield row_batch.slice(rows[0], rows[-1] + 1)
        elif rows:
            yield row_batch.take(rows)


def survivors(given: Keys, made: Keys) -> NDArray[np.bool_]:
    """Which of an op's input rows are in its output."""
    found = np.full(len(given), len(given) == len(made))
    if len(given) != len(made):
        left = made[::-1, HASH].tolist()
        for row, hashed in enumerate(given[:, HASH].tolist()):
            if left and left[-1] == hashed:
                found[row] = True
                left.pop()
    return found


def _spread(column: Column, places: NDArray[np.intp], rows: int) -> Column:
    if isinstance(column, Dense):
        array = np.zeros((rows, *column.array.shape[1:]), column.array.dtype)
        array[places] = column.array
        return Dense(array)
    is_blob = isinstance(column, Blobs)
    blank = _BLANKS[column.kind] if is_blob else np.empty((0,) * column.shapes.shape[1], column.dtype)  # type: ignore[union-attr]
    values = [blank] * rows
    for place, value in zip(places.tolist(), column.views()):
        values[place] = value
    return column_of(values, own=True)


def with_blanks(keys: Keys, is_made: NDArray[np.bool_], made: Sequence[RowBatch]) -> Iterator[RowBatch]:
    """A row for each key. Those that were not `made` join the nearest batch before them, or the first."""
    if not made:
        yield RowBatch.of(keys, (), [])
    places, start = np.flatnonzero(is_made), 0
    for row_batch in made:
        own, places = places[: row_batch.rows] - start, places[row_batch.rows :]
        stop = int(places[0]) if len(places) else len(keys)
        if stop - start == row_batch.rows:
            yield with_keys(row_batch, keys[start:stop])
        else:
            columns = [_spread(column, own, stop - start) for column in row_batch.columns()]
            yield RowBatch.of(keys[start:stop], row_batch.names, columns)
        start = stop


def rows_in(row_batches: Sequence[RowBatch]) -> Iterator[Row]:
    for each in row_batches:
        values = zip(*[column.views() for column in each.columns()]) if each.names else [()] * each.rows
        yield from ((each.names, list(row)) for row in values)


def _gathered(values: Sequence[Any], allocate: Allocate) -> Column:
    """A copy."""
    first = values[0]
    if set(map(type, values)) != {np.ndarray} or first.dtype.hasobject or not first.dtype.itemsize:
        return column_of(values)
    if len({(value.dtype, value.ndim) for value in values}) > 1:
        return column_of(values)
    shapes = [value.shape for value in values]
    if len(set(shapes)) > 1:
        flat = np.concatenate(values, axis=None, dtype=first.dtype)
        return Ragged(first.dtype, np.array(shapes, np.int64), offsets_of([v.size for v in values]), flat)
    target = allocate((len(values), *first.shape), first.dtype)
    np.concatenate(values, axis=None, out=target.reshape(-1))
    return Dense(target)


def assembled(keys: Keys, rows: Sequence[Row], allocate: Allocate) -> Iterator[RowBatch]:
    start = 0
    for names, run in groupby(rows, lambda row: row[0]):
        values = [row[1] for row in run]
        columns = [_gathered(column, allocate) for column in zip(*values)]
        yield RowBatch.of(keys[start : start + len(values)], names, columns)
        start += len(values)
