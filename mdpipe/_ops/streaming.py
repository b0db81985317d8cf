"""The source that reads blocks of files, each from its start."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._ops.contracts import BlockReader, Unreadable, Values
from mdpipe._ops.job import Job
from mdpipe._ops.op import Length, Op
from mdpipe._ops.order import permute
from mdpipe._ops.sources import source_keys
from mdpipe._plan.work import FINAL, MORE
from mdpipe._transport.block import Block

_ROW_BITS = 36  # a position is the block's number, then the row's within it


@dataclass
class _Open:
    """A stream that a worker keeps open between tasks, and the place that it has reached."""

    place: tuple[int, ...]  # the block and the row
    items: Iterator[Any]
    waiting: Any = None  # the rest of a piece that was read but not published


@dataclass(eq=False)
class BlocksOp(Op):
    """Shards are equal runs of rows through the blocks, so they need `counts`."""

    reader: BlockReader
    shuffle: bool
    num_shards: int = 1
    shard_id: int = 0
    exact: bool = False
    counts: NDArray[np.int64] | None = None
    _open: _Open | None = field(default=None, init=False)
    _spans: tuple[int, list[tuple[int, int, int | None]]] | None = field(default=None, init=False)

    def count_rows(self) -> NDArray[np.int64]:
        if self.counts is None:
            self.counts = np.array([self.reader.count(b) for b in range(self.reader.num_blocks)], np.int64)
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
        return [self.reader.fingerprint(), self.shuffle]

    def prepare(self) -> None:
        self.reader.prepare()

    def locate(self, position: int, index: int) -> str | None:
        return self.reader.locate(position >> _ROW_BITS)

    def _plan_pass(self, key: int) -> list[tuple[int, int, int | None]]:
        """The blocks to read in this pass, in order: each one's number, first row, and end row if any."""
        blocks = np.arange(self.reader.num_blocks)
        order = (permute(len(blocks), key, blocks) if self.shuffle and len(blocks) else blocks).tolist()
        if self.num_shards == 1:
            return [(block, 0, None) for block in order]
        (first, left), spans = self._shard(), list[tuple[int, int, int | None]]()
        for block in order * 2:
            rows = int(self.count_rows()[block])
            if first < rows and left:
                spans.append((block, first, min(rows, first + left)))
                left -= min(rows - first, left)
            first = max(0, first - rows)
        return spans

    def run(self, job: Job) -> None:
        key, unit, detail = job.pass_key(), job.work.units[0], job.work.detail
        if self._spans is None or self._spans[0] != key:
            self._spans = key, self._plan_pass(key)
        if unit >= len(self._spans[1]):
            job.needs = FINAL
            return
        block, first, last = self._spans[1][unit]
        row = first + detail.skip
        stop = min(last or 2**_ROW_BITS, 2**_ROW_BITS if detail.stop is None else first + detail.stop)
        stream, self._open = self._open, None
        if stream is None or stream.place != (block, row):
            stream = _Open((), self.reader.read(block, row))
        while row < stop:
            job.at = (0, job.node.stage, block << _ROW_BITS, row)
            job.host.seat[1] = row
            piece = stream.waiting or next(stream.items, None)
            if piece is None:
                return
            if job.units and (job.units >= job.work.max_rows or job.is_full()):
                self._open, job.needs = _Open((block, row), stream.items, piece), MORE
                return
            before = job.units
            stream.waiting = self._emit(
                job, piece, block, row, min(stop - row, job.work.max_rows - job.units)
            )
            row += job.units - before
            if job.failure is not None:
                return

    def _emit(self, job: Job, piece: list[Values] | Unreadable, block: int, row: int, most: int) -> Any:
        """Publish rows from the front of a piece, and return what is left of it."""
        rows = np.arange(row, row + (1 if isinstance(piece, Unreadable) else min(len(piece[0]), most)))
        keys = source_keys(job, rows + (block << _ROW_BITS), rows)
        if isinstance(piece, Unreadable):
            job.fail_unit(piece.error, keys[0])
            return None
        if not len(rows):
            return None
        done = job.together(lambda a, b, _: [values[a:b] for values in piece], keys, job.allocate)
        if done.rows:
            job.add(Block.of(keys[: done.rows], self.reader.columns, done.columns), done.rows)
        if done.error is not None:
            job.fail_unit(done.error, keys[done.rows])
        used = done.rows + (done.error is not None)
        return [values[used:] for values in piece] if used < len(piece[0]) else None
