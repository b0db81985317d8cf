"""The source that shuffles the rows of many splits together, a window at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from mdpipe._ops.context import TaskContext
from mdpipe._ops.indexed_source import source_keys
from mdpipe._ops.keys import POSITION
from mdpipe._ops.op import Length
from mdpipe._ops.split_source import ROW_BITS, SplitReaderOp
from mdpipe._ops.window_order import Deal, Ints, Shape
from mdpipe._ops.window_reading import Loading, OpenSplit, Queue, SplitFailed, Window
from mdpipe._plan.plan import BufferInfo
from mdpipe._plan.traits import Traits
from mdpipe._readers.contract import SplitReader, checked, copied, is_built_in
from mdpipe._readers.splits import FileSplits
from mdpipe._schedule.splits import Windows
from mdpipe._schedule.task import FINAL
from mdpipe._seeding.draws import combine
from mdpipe._shm.columns import Allocate, Values
from mdpipe._shm.row_batch import RowBatch

_SAMPLED_ROWS = 32
_SAMPLED_SPLITS = 4
_OBJECT_BYTES = 32
_PACE = 1.5  # the next window has all been asked for when two thirds of this one are used


def _weight(value: Any, depth: int = 0) -> int:
    """A rough size that is the same in every release of Python, as `sys.getsizeof` is not."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return value.nbytes + 3 * _OBJECT_BYTES * bool(value.ndim)
    if isinstance(value, str | bytes | bytearray):
        return len(value) + _OBJECT_BYTES
    value = getattr(value, "__dict__", value)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set) and depth < 16:
        return _OBJECT_BYTES + sum(_weight(each, depth + 1) for each in value)
    return _OBJECT_BYTES


def _measured_row_bytes(reader: SplitReader, open_split: OpenSplit) -> float:
    """From the first rows of a few splits. It is few, since every rank reads them."""
    count, means = reader.num_splits, list[float]()
    samples = min(_SAMPLED_SPLITS, 1 + count // 128)
    for sample in range(samples):
        for split in range(count * sample // samples, count * (sample + 1) // samples):
            try:
                pieces = (piece for piece in open_split(split, 0) if isinstance(piece, list))
                rows = islice((row for piece in pieces for row in zip(*piece)), _SAMPLED_ROWS)
                weights = [sum(map(_weight, row)) for row in rows]
            except Exception as error:
                raise SplitFailed(split, 0) from error
            if weights:
                means.append(sum(weights) / len(weights))
                break
    return sum(means) / max(1, len(means))


def _first_splits(reader: SplitReader) -> Ints:
    """Of each file, and then the number of splits. A split with no file is one of its own."""
    if isinstance(reader, FileSplits):
        return np.unique(reader.first_splits)
    paths = [reader.locate(split) for split in range(reader.num_splits)]
    firsts = [n for n, path in enumerate(paths) if not n or path is None or path != paths[n - 1]]
    return np.array([*firsts, len(paths)], np.int64)


def _shape_of(reader: SplitReader, open_split: OpenSplit, window_bytes: int) -> Shape:
    firsts = _first_splits(reader)
    files = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))
    seekable = np.array([reader.can_seek(split) for split in firsts[:-1].tolist()], np.bool_)[files]
    given = reader.stored_bytes()
    sizes = np.ones_like(files) if given is None else np.array(given, np.int64)
    if sizes.shape != files.shape:
        raise ValueError(f"{type(reader).__name__}.stored_bytes must give a size for each split")
    row_bytes = reader.mean_row_bytes() or _measured_row_bytes(reader, open_split)
    return Shape(files, sizes, seekable, max(1, int(row_bytes)), reader.open_split_bytes(), window_bytes)


class _Pass:
    """The window that is being given out, and the one after it."""

    def __init__(self, op: WindowedOp, shape: Shape, key: int, is_first: bool) -> None:
        self.key, self.shape, self._op = key, shape, op
        self._reader = op.reader.unparsed() or op.reader
        # The first pass reads each split from its front, so that it needs no index.
        self._cuts = (op.by_file or not is_first) and bool(shape.is_large().any())
        if op.by_file or self._cuts or op.num_shards > 1 or op.reader.has_index():
            op.count_rows()
        self._counts = op.counts
        self.total = None if op.counts is None else int(op.counts.sum())
        # The groups of splits that are shuffled together: each one's first split, and its first place.
        self._firsts, self._origins = np.array([0, len(shape.files)]), np.zeros(1, np.int64)
        if op.by_file:
            self._firsts = np.append(np.flatnonzero(np.diff(shape.files, prepend=-1)), len(shape.files))
            self._origins = np.cumsum([0, *op.count_rows()])[self._firsts[:-1]]
        self._dealt: tuple[int, Deal, list[Queue]] | None = None
        self._window: Window | None = None
        self._next: Loading | None = None

    def _locate(self, place: int) -> tuple[int, int, int]:
        """A place's group, the number of its window in that, and the window's first place."""
        group = int(self._origins.searchsorted(place, "right")) - 1
        number, within = divmod(place - int(self._origins[group]), self.shape.rows_in(1))
        return group, number, place - within

    def _load(self, place: int) -> Loading:
        group, number, start = self._locate(place)
        if self._dealt is None or self._dealt[0] != group:
            splits = np.arange(*self._firsts[group : group + 2])
            deal = Deal(self.shape, splits, combine(self.key, group), self._counts, self._cuts)
            open_split = partial(self._op.pieces, self._reader)
            self._dealt = group, deal, [Queue(deal, n, self._reader, open_split) for n in range(deal.queues)]
        step = self._op.num_shards
        first = start + (place - start) % step
        return Loading(*self._dealt[1:], number, start, first, step, self._reader.reads_in_threads)

    def _has(self, window: Window, place: int) -> bool:
        return window.first + window.released * self._op.num_shards <= place < window.stop

    def window_at(self, place: int) -> Window | None:
        """None if the pass ends before that place."""
        if self.total is not None and place >= self.total:
            return None
        if self._window is None or not self._has(self._window, place):
            ahead, self._window, self._next = self._next, None, None
            try:
                if ahead is not None and ahead.start != self._locate(place)[2]:
                    ahead.abandon()
                    ahead = None
                self._window = window = (ahead or self._load(place)).finish()
            except BaseException:
                self._dealt = None  # threads may still be moving its queues
                raise
            if self.total is None and 0 < window.rows < self.shape.rows_in(1):
                self.total = window.stop
        return self._window if place < self._window.stop else None

    def read_ahead(self, window: Window, used: int) -> None:
        place = window.first + window.rows * self._op.num_shards
        if self._reader.reads_in_threads and (self.total is None or place < self.total):
            self._next = self._next or self._load(place)
            self._next.read_ahead(_PACE * used / window.rows)

    def close(self) -> None:
        if self._next is not None:
            self._next.abandon()


@dataclass(eq=False)
class WindowedOp(SplitReaderOp):
    """Shard r of N takes the places r, r + N and so on of one order, which `window_order` describes.

    One worker holds the window. Whatever the order, a row's key has its split and its number there.
    """

    by_file: bool = False  # the files keep their order, and each is shuffled on its own
    window_bytes: int = 0
    _shape: Shape | None = field(default=None, init=False)
    _pass: _Pass | None = field(default=None, init=False)

    def traits(self) -> Traits:
        rows = None if self.counts is None else self._rows(int(self.counts.sum()))
        return Windows(rows, fallible=True, sequential=True)

    def _rows(self, total: int) -> int:
        return max(0, -(-(total - self.shard_id * self.exact) // self.num_shards))

    def length(self, inputs: Sequence[Length]) -> Length:
        return self._rows(int(self.count_rows().sum()))

    def fingerprint(self) -> Any:
        return [*super().fingerprint(), "windows", self.by_file, self.window_bytes]

    def buffer_info(self) -> BufferInfo:
        advice = "call config.set_shuffle_window_bytes with less, before the source is made"
        return BufferInfo(f"{self.window_bytes / 2**20:,.0f} MiB shuffle window", advice, 0)

    def run(self, task: TaskContext) -> None:
        try:
            self._run(task)
            return
        except SplitFailed as failed:
            task.at, cause = (0, task.node.stage, failed.split << ROW_BITS, failed.row), failed.__cause__
        assert cause is not None
        raise cause

    def _open_pass(self, task: TaskContext) -> _Pass:
        if self._shape is None:
            reader = self.reader.unparsed() or self.reader
            self._shape = _shape_of(reader, partial(self.pieces, reader), self.window_bytes)
        if self._pass is None or self._pass.key != task.pass_key():
            if self._pass is not None:
                self._pass.close()
            self._pass = _Pass(self, self._shape, task.pass_key(), not any(task.spec.pass_id))
        return self._pass

    def _run(self, task: TaskContext) -> None:
        current, units, step = self._open_pass(task), task.spec.units, self.num_shards
        places = np.arange(units.start, units.stop) if isinstance(units, range) else np.array(units, np.int64)
        places = padded = places * step + self.shard_id
        if step > 1 and current.total:
            # A short share repeats its last row: one from the start of the order would cost a whole window.
            last = places - step if self.shard_id < current.total else places % current.total
            places = np.where(places < current.total, places, last)
        while task.units < len(units) and not (task.units and task.is_full()):
            if (window := current.window_at(int(places[task.units]))) is None:
                task.needs = FINAL
                return
            most = max(1, (task.spec.max_bytes - task.nbytes) // current.shape.row_bytes)
            own = places[task.units : task.units + most]
            numbers = (own[own < window.stop] - window.first) // step
            window.release(int(numbers[0]) - 1)  # a short share repeats its last row
            self._emit_rows(task, window, numbers, padded[task.units :])
            if task.failure is not None:
                return
            current.read_ahead(window, int(numbers[-1]) + 1)
            del window  # before the next is put together

    def _emit_rows(self, task: TaskContext, window: Window, numbers: Ints, places: Ints) -> None:
        reader, parses = self.reader, self.reader.unparsed() is not None
        splits, rows, indices, error = window.find(numbers)
        keys = source_keys(task, places[: len(rows)], rows)
        keys[:, POSITION] = (splits << ROW_BITS) + rows

        def values(start: int, stop: int, _: Allocate) -> list[Values]:
            piece = window.values(indices[start:stop])
            if not parses:
                return piece
            piece = checked(reader, reader.parse_rows(piece, splits[start:stop]), stop - start, "parse_rows")
            return piece if is_built_in(reader) else copied(piece)

        failed: BaseException | None = error
        good = len(indices)
        if good:
            done = task.together(values, keys[:good], task.allocate)
            if done.rows:
                task.add(RowBatch.of(keys[: done.rows], tuple(reader.columns), done.columns), done.rows)
            if done.rows < good:
                good, failed = done.rows, done.error
        if failed is not None:
            task.fail_unit(failed, keys[good])
