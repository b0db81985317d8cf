"""`pack`'s quick path: plain vectors of one dtype lie end to end, and many rows are cut from them at once.

It gives the rows, keys and journal entries that `PackOp` gives a row at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdpipe._ops.buffered import Row
from mdpipe._ops.keys import HASH
from mdpipe._schedule.buffered import Picks
from mdpipe._seeding.draws import combine_each
from mdpipe._shm.columns import Column, Dense, Ragged
from mdpipe._shm.row_batch import RowBatch

Ints = NDArray[np.int64]


class Tape(NamedTuple):
    """Documents that are not used up. The first one is whole, though its front may have been used."""

    ids: Ints
    keys: NDArray[np.uint64]
    lengths: Ints
    values: list[NDArray[Any]]  # for each column

    def rows(self, names: tuple[str, ...]) -> Iterator[tuple[int, Row]]:
        ends = np.cumsum(self.lengths)[:-1]
        columns = [np.split(each, ends) for each in self.values]
        for name, key, *values in zip(self.ids.tolist(), self.keys.tolist(), *columns):
            yield name, Row(key, names, tuple(values))


def _flat(column: Column) -> tuple[Ints, NDArray[Any]] | None:
    if isinstance(column, Dense) and column.array.ndim == 2:
        return np.full(len(column), column.array.shape[1]), column.array.reshape(-1)
    if not isinstance(column, Ragged) or column.shapes.shape[1] != 1:
        return None
    data, offsets = column.data, column.offsets
    return np.diff(offsets), np.concatenate(data) if isinstance(data, list) else data[
        offsets[0] : offsets[-1]
    ]


def tape_of(row_batch: RowBatch, names: Sequence[str], first_id: int) -> Tape | None:
    """None unless those columns hold vectors of equal lengths. It still refers to the batch's memory."""
    if not set(names) <= set(row_batch.names):
        return None
    found = [flat for name in names if (flat := _flat(row_batch.column(name)))]
    if len(found) < len(names) or not all(np.array_equal(each[0], found[0][0]) for each in found[1:]):
        return None
    ids = np.arange(first_id, first_id + row_batch.rows)
    return Tape(ids, row_batch.keys(), found[0][0], [values for _, values in found])


def tape_of_row(name: int, row: Row, names: Sequence[str]) -> Tape | None:
    values = [row.value(each) for each in names if each in row.names]
    if len(values) < len(names) or not all(type(each) is np.ndarray and each.ndim == 1 for each in values):
        return None
    if len(set(map(len, values))) > 1:
        return None
    return Tape(np.array([name]), np.array([row.key], np.uint64), np.array([len(values[0])]), values)


def joined(parts: Sequence[Tape | None]) -> Tape | None:
    """A copy. None if a part is, or unless each column has numbers of one dtype."""
    tapes = [each for each in parts if each is not None]
    kinds = {tuple(each.dtype for each in tape.values) for tape in tapes}
    if len(tapes) < len(parts) or len(kinds) != 1 or any(each.kind not in "biuf" for each in kinds.pop()):
        return None
    ids, keys, lengths, values = zip(*tapes)
    columns = [np.concatenate(each) for each in zip(*values)]
    return Tape(np.concatenate(ids), np.concatenate(keys), np.concatenate(lengths), columns)


class Cut(NamedTuple):
    keys: NDArray[np.uint64]
    values: list[NDArray[Any]]
    picks: Picks
    following: Ints  # for each row: the place on the tape of the first document that it has not touched
    rest: Tape


def cut(tape: Tape, mark: int, rows: int, size: int, segments: bool) -> Cut:
    """So many full rows, which begin `mark` elements into the tape."""
    stops, ends = mark + size * np.arange(1, rows + 1), np.cumsum(tape.lengths)
    starts, lasts = ends - tape.lengths, ends.searchsorted(stops)
    carries = ends[lasts] > stops
    marks, nexts = (stops - starts[lasts]) * carries, lasts + ~carries
    firsts, marks_before = np.append(0, nexts[:-1]), np.append(mark, marks[:-1])
    counts = lasts + 1 - firsts
    bounds = np.cumsum(counts)
    used = tape.ids[np.arange(bounds[-1]) + (firsts + counts - bounds).repeat(counts)]
    keys = tape.keys[firsts]
    keys[:, HASH] ^= combine_each(marks_before)
    values = [each[mark : stops[-1]].reshape(rows, size) for each in tape.values]
    if segments:
        values += _segments(starts[1 : lasts[-1] + 1] - mark, rows, size)
    left, front = nexts[-1], stops[-1] - marks[-1]
    rest = Tape(tape.ids[left:], tape.keys[left:], tape.lengths[left:], [v[front:] for v in tape.values])
    return Cut(keys, values, Picks(used.tolist(), bounds.tolist(), marks.tolist()), lasts + 1, rest)


def _segments(starts: Ints, rows: int, size: int) -> list[NDArray[np.int32]]:
    edges = np.union1d(starts, size * np.arange(rows + 1))
    begins, counts = edges[:-1], np.diff(edges)
    numbers = np.arange(1, len(edges)) - begins.searchsorted(begins - begins % size)
    offsets = (begins % size).astype(np.int32).repeat(counts).reshape(rows, size)
    return [
        numbers.astype(np.int32).repeat(counts).reshape(rows, size),
        np.arange(size, dtype=np.int32) - offsets,
    ]
