"""The source that reads splits of files, each from its start."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._ops.context import TaskContext
from mdpipe._ops.indexed_source import source_keys
from mdpipe._ops.op import Length, Op, Shard
from mdpipe._ops.order import permute
from mdpipe._plan.traits import Traits
from mdpipe._readers.contract import (
    SplitReader,
    Unreadable,
    count_of,
    counts_of,
    fingerprint_of,
    is_built_in,
    path_of,
    read_split,
)
from mdpipe._schedule.splits import SplitRange, Splits
from mdpipe._schedule.task import FINAL, MORE
from mdpipe._shm.columns import Values
from mdpipe._shm.row_batch import RowBatch
from mdpipe._shm.segment import ROW_INDEX

ROW_BITS = 36  # a position is the split's number, then the row's within it


@dataclass
class _OpenStream:
    """A stream that a worker keeps open between tasks, and the place that it has reached."""

    place: tuple[int, ...]  # the split and the row
    items: Iterator[Any]
    waiting: Any = None  # the rest of a piece that was read but not published


@dataclass(eq=False)
class SplitReaderOp(Op):
    """A shard is a run of consecutive rows, which may span splits, so sharding needs each split's count."""

    reader: SplitReader
    shuffle: bool
    num_shards: int = 1
    shard_id: int = 0
    exact: bool = False
    counts: NDArray[np.int64] | None = None
    _open: _OpenStream | None = field(default=None, init=False)
    _skips: bool = field(default=False, init=False)  # the reader has been seen to obey `skip`
    _spans: tuple[int, list[tuple[int, int, int | None]]] | None = field(default=None, init=False)

    def traits(self) -> Traits:
        # One unit more, because a shard that wraps round may meet a split twice.
        return Splits(int(self.reader.num_splits) + 1, fallible=True)

    def draws_order(self) -> bool:
        return self.shuffle

    def shard(self) -> Shard:
        return Shard(self.num_shards, self.shard_id, self.exact)

    def count_rows(self) -> NDArray[np.int64]:
        if self.counts is None:
            self.counts = counts_of(self.reader)
        return self.counts

    def _shard(self) -> tuple[int, int]:
        """The first row of this shard, and its length."""
        total, shards = int(self.count_rows().sum()), self.num_shards
        if self.exact:
            first = total * self.shard_id // shards
            return first, total * (self.shard_id + 1) // shards - first
        return -(-total // shards) * self.shard_id % max(total, 1), -(-total // shards)

    def length(self, inputs: Sequence[Length]) -> Length:
        return self._shard()[1]

    def fingerprint(self) -> Any:
        reader = self.reader  # a built-in one has its layout in its own fingerprint
        layout = [] if is_built_in(reader) else [reader.columns, int(reader.num_splits)]
        return [fingerprint_of(reader), self.shuffle, *layout]

    def user_code(self) -> list[Any]:
        return [] if is_built_in(self.reader) else [self.reader]

    def prepare(self) -> None:
        self.reader.prepare()

    def locate(self, position: int, index: int) -> str | None:
        return path_of(self.reader, position >> ROW_BITS)

    def _plan_pass(self, key: int) -> list[tuple[int, int, int | None]]:
        """The splits to read in this pass, in order: each one's number, first row, and end row if any."""
        splits = np.arange(self.reader.num_splits)
        order = (permute(len(splits), key, splits) if self.shuffle and len(splits) else splits).tolist()
        if self.num_shards == 1:
            return [(split, 0, None) for split in order]
        (first, left), spans = self._shard(), list[tuple[int, int, int | None]]()
        for split in order * 2:
            rows = int(self.count_rows()[split])
            if first < rows and left:
                spans.append((split, first, min(rows, first + left)))
                left -= min(rows - first, left)
            first = max(0, first - rows)
        return spans

    def pieces(self, reader: SplitReader, split: int, skip: int) -> Iterator[list[Values] | Unreadable]:
        """`reader` is the op's own, or its unparsed twin."""
        rows = None if self.counts is None else int(self.counts[split])
        if skip and not is_built_in(reader):
            rows = count_of(reader, split) if rows is None else rows
            if not self._skips:
                # Skipping every row must give none. If it ignores `skip`, it fails here, and repeats no row.
                list(read_split(reader, split, rows, rows))
                self._skips = True
        yield from read_split(reader, split, skip, rows, copies=not is_built_in(reader))

    def run(self, task: TaskContext) -> None:
        key, unit, detail = task.pass_key(), task.spec.units[0], task.detail(SplitRange)
        if self._spans is None or self._spans[0] != key:
            self._spans = key, self._plan_pass(key)
        if unit >= len(self._spans[1]):
            task.needs = FINAL
            return
        split, first, last = self._spans[1][unit]
        row = first + detail.skip
        stop = min(last or 2**ROW_BITS, 2**ROW_BITS if detail.stop is None else first + detail.stop)
        stream, self._open = self._open, None
        if stream is None or stream.place != (split, row):
            stream = _OpenStream((), self.pieces(self.reader, split, row))
        while row < stop:
            task.at = (0, task.node.stage, split << ROW_BITS, row)
            task.host.status[ROW_INDEX] = row
            piece = stream.waiting or next(stream.items, None)
            if piece is None:
                return
            if task.units and (task.units >= task.spec.max_rows or task.is_full()):
                self._open, task.needs = _OpenStream((split, row), stream.items, piece), MORE
                return
            before = task.units
            stream.waiting = self._emit(
                task, piece, split, row, min(stop - row, task.spec.max_rows - task.units)
            )
            row += task.units - before
            if task.failure is not None:
                return

    def _emit(
        self, task: TaskContext, piece: list[Values] | Unreadable, split: int, row: int, most: int
    ) -> Any:
        """Publish rows from the front of a piece, and return what is left of it."""
        rows = np.arange(row, row + (1 if isinstance(piece, Unreadable) else min(len(piece[0]), most)))
        keys = source_keys(task, rows + (split << ROW_BITS), rows)
        if isinstance(piece, Unreadable):
            task.fail_unit(piece.error, keys[0])
            return None
        done = task.together(lambda a, b, _: [values[a:b] for values in piece], keys, task.allocate)
        if done.rows:
            task.add(RowBatch.of(keys[: done.rows], tuple(self.reader.columns), done.columns), done.rows)
        if done.error is not None:
            task.fail_unit(done.error, keys[done.rows])
        used = done.rows + (done.error is not None)
        return [values[used:] for values in piece] if used < len(piece[0]) else None
