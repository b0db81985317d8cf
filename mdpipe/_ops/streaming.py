"""The sources that can only be read onward: blocks of files, and plain generators."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._ops.contracts import BlockReader, Unreadable, Values
from mdpipe._ops.draws import combine
from mdpipe._ops.job import Fatal, Job, Sink, as_row
from mdpipe._ops.op import Length, Op
from mdpipe._ops.order import permute
from mdpipe._ops.seeding import Seeder
from mdpipe._ops.sources import cast_row, source_keys
from mdpipe._plan.work import FINAL, MORE
from mdpipe._transport.block import Block
from mdpipe._transport.builder import as_array

_ROW_BITS = 36  # a position is the block's number, then the row's within it


@dataclass
class _Open:
    """A stream that a worker keeps open between tasks, and the place that it has reached."""

    place: tuple[Any, ...]
    items: Iterator[Any]
    waiting: Any = None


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
        """Each unit's block, first row and last row plus one."""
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


def _digest(values: Sequence[Any]) -> int:
    """Of a row's arrays and text: enough to notice a generator that does not repeat itself."""
    digest = 0
    for value in values:
        for part in value.values() if isinstance(value, dict) else [value]:
            array = as_array(part)
            if isinstance(part, str | bytes):
                digest = zlib.crc32(ascii(part[:4096]).encode(), digest)
            elif array is not None and array.dtype.kind in "biufcU" and array.dtype.itemsize != 16:
                digest = zlib.crc32(array.flat[:4096].tobytes(), digest)
    return digest


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


@dataclass(eq=False)
class GeneratorOp(Op):
    """A generator function or an iterable.

    Its memo is: the rows given, the last one's digest, its own state, and the rows made for all shards.
    """

    source: Any
    columns: tuple[str, ...]
    types: Sequence[np.dtype[Any]] | None = None
    worker_init: Callable[[int], None] | None = None
    num_shards: int = 1
    shard_id: int = 0
    exact: bool = False
    _open: _Open | None = field(default=None, init=False)
    _first_state: str | None = field(default=None, init=False)
    _used: bool = field(default=False, init=False)

    def length(self, inputs: Sequence[Length]) -> Length:
        try:
            size = len(self.source)
        except TypeError:
            return None
        return len(range(self.shard_id, size, self.num_shards)) if self.exact else -(-size // self.num_shards)

    def fingerprint(self) -> Any:
        return self.columns

    def user_code(self) -> list[Any]:
        return [self.source]

    def keeps_state(self) -> bool:
        return _has_state(self.source)

    @cached_property
    def _seeder(self) -> Seeder | None:
        seeder = Seeder([self.source])
        return None if seeder.inert else seeder

    def _begin(self, state: str | None) -> Iterator[Any]:
        source = self.source
        if _has_state(source):  # each pass starts from the same state, however far the last one got
            self._first_state = self._first_state or self._state(source)
            source.load_state_dict(json.loads(state or self._first_state))
        items: Iterator[Any] = iter(source if hasattr(type(source), "__iter__") else source())
        once = items is source and (type(source).__module__ in ("builtins", "itertools"))
        if once and self._used:
            raise Fatal("its iterator is used up; pass a function that makes it, so that each epoch gets one")
        self._used = True
        if state is not None and not _has_state(source):
            items.load_state_dict(json.loads(state))  # type: ignore[attr-defined]
        return items

    @staticmethod
    def _state(holder: Any) -> str:
        state = holder.state_dict()
        try:
            return json.dumps(state)
        except TypeError as error:
            raise Fatal(f"its state_dict() must give what JSON can hold: {error}") from None

    def run(self, job: Job) -> None:
        skip, stop, memo = job.work.detail
        base = combine(job.pass_key(), job.node.salt[0])
        stream, self._open = self._open, None
        at = skip
        if stream is None or stream.place != (base, skip):
            at = memo[0] if memo and memo[2] is not None else 0
            job.at = (0, job.node.stage, 0, 0)
            job.enter(base, 0, self._seeder)
            stream = _Open((), self._begin(memo and memo[2]), memo[3] if at else 0)
        sink, values = Sink(job, job.work.max_rows), None
        try:
            while stop is None or at < stop:
                if sink.rows and sink.is_full():
                    holder = next((each for each in (self.source, stream.items) if _has_state(each)), None)
                    state = None if holder is None else self._state(holder)
                    job.needs, job.note = MORE, [at, _digest(values or ()), state, stream.waiting]
                    self._open = _Open((base, at), stream.items, stream.waiting)
                    break
                found = self._next_row(job, stream, base, at)
                if found is None:
                    break
                key, values = found
                at += 1
                if at > skip:
                    sink.add(key, self.columns, values)
                elif memo and at == memo[0] and _digest(values) != memo[1]:
                    raise Fatal("it gave other rows when it was run again, so its place cannot be found")
        finally:
            sink.flush()
            job.units = sink.rows

    def _next_row(self, job: Job, stream: _Open, base: int, at: int) -> tuple[Any, Sequence[Any]] | None:
        """This shard's row number `at`. `stream.waiting` counts the rows that the generator has made."""
        position = at * self.num_shards + self.shard_id
        while (made := stream.waiting) <= position:
            key = (base + made * 0x9E3779B97F4A7C15) & (2**64 - 1)
            job.at = (key, job.node.stage, made, made)
            job.enter(key if self._seeder is None else combine(key), made, self._seeder)
            try:
                row = next(stream.items)
            except StopIteration:
                if self.exact or made <= at * self.num_shards:
                    return None
                # The last round is short: wrap, so that every shard has as many rows.
                again = _Open((), self._begin(None), 0)
                wrapped = GeneratorOp(self.source, self.columns, self.types)
                found = wrapped._next_row(job, again, base, position % made)
                stream.items = iter(())
                return found
            stream.waiting = made + 1
        if self.types is not None:
            return job.at, cast_row(row, self.columns, self.types)
        return job.at, as_row(row, self.columns)
