"""The ops that read rows by index."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._calls.coroutines import then
from mdpipe._ops.context import Partial, TaskContext, as_row
from mdpipe._ops.keys import HASH, INDEX, POSITION, SOURCE
from mdpipe._ops.op import Length, Op, Shard
from mdpipe._ops.order import Selection
from mdpipe._plan.traits import Traits
from mdpipe._readers.contract import IndexedReader, copied, fingerprint_of, is_built_in, path_of, read_rows
from mdpipe._schedule.indexed import Indexed
from mdpipe._schedule.sampled import Sampled, SampledIndices
from mdpipe._seeding.draws import combine, keyed
from mdpipe._seeding.seeder import Seeder
from mdpipe._shm import promotion
from mdpipe._shm.columns import Allocate, Values
from mdpipe._shm.row_batch import RowBatch


def row_hashes(pass_key: int, source: int, positions: NDArray[np.int64]) -> NDArray[np.uint64]:
    return keyed(combine(pass_key, source), positions)


def source_keys(
    task: TaskContext, positions: NDArray[np.int64], indices: NDArray[np.int64]
) -> NDArray[np.uint64]:
    keys = np.empty((len(positions), 4), np.uint64)
    keys[:, HASH] = row_hashes(task.pass_key(), task.node.rng_id.source, positions)
    keys[:, SOURCE] = task.node.stage
    keys[:, POSITION] = positions
    keys[:, INDEX] = indices
    return keys


def cast_row(row: Any, names: Sequence[str], types: Sequence[np.dtype[Any]]) -> tuple[Any, ...]:
    return tuple(promotion.cast(value, dtype) for value, dtype in zip(as_row(row, names), types))


@dataclass(eq=False)
class IndexedOp(Op):
    columns: tuple[str, ...]
    size: int
    selection: Selection | None  # None: the trainer supplies the indices
    sampler_length: int | None

    def traits(self) -> Traits:
        return (
            Sampled(fallible=True)
            if self.selection is None
            else Indexed(self.selection.length, fallible=True)
        )

    def draws_order(self) -> bool:
        return self.selection is None or not self.selection.order.is_fixed()

    def shard(self) -> Shard:
        chosen = self.selection
        return Shard() if chosen is None else Shard(chosen.num_shards, chosen.shard_id, chosen.exact)

    @abstractmethod
    def read(self, task: TaskContext, indices: NDArray[np.int64], keys: NDArray[np.uint64]) -> Partial: ...

    def length(self, inputs: Sequence[Length]) -> Length:
        return self.sampler_length if self.selection is None else self.selection.length

    def fingerprint(self) -> Any:
        order = self.selection and [self.selection.order.describe(), self.selection.num_samples]
        return [self.columns, self.size, order]

    def run(self, task: TaskContext) -> None:
        self.read_keys(task, self.keys_of(task))

    def keys_of(self, task: TaskContext) -> NDArray[np.uint64]:
        units = task.spec.units
        positions = np.arange(units.start, units.stop) if isinstance(units, range) else np.array(units)
        if self.selection is None:
            indices = np.array(task.detail(SampledIndices).items, np.int64)
        else:
            positions = self.selection.positions(positions)
            # The same key for every source, so that zipped sources of one length stay paired.
            indices = self.selection.indices(task.pass_key(), positions)
        return source_keys(task, positions, indices)

    def read_keys(self, task: TaskContext, keys: NDArray[np.uint64]) -> None:
        indices = keys[:, INDEX].astype(np.int64)
        while True:
            task.at = keys[0].tolist()
            done = self.read(task, indices, keys)
            if done.rows:
                task.add(RowBatch.of(keys[: done.rows], self.columns, done.columns), done.rows)
            if done.error is not None:
                task.fail_unit(done.error, keys[done.rows])
            used = done.rows + (done.error is not None)
            indices, keys = indices[used:], keys[used:]
            if task.caller is None or not len(keys) or task.is_full():
                return


@dataclass(eq=False)
class ReaderOp(IndexedOp):
    reader: IndexedReader

    def fingerprint(self) -> Any:
        return [*super().fingerprint(), fingerprint_of(self.reader)]

    def user_code(self) -> list[Any]:
        return [] if is_built_in(self.reader) else [self.reader]

    def prepare(self) -> None:
        self.reader.prepare()

    def locate(self, position: int, index: int) -> str | None:
        return path_of(self.reader, index)

    def _row(self, index: int) -> tuple[Any, ...]:
        """A remote reader's rows are read one a call, and the calls overlap."""
        return tuple(values[0] for values in read_rows(self.reader, np.array([index]), np.empty))

    def read(self, task: TaskContext, indices: NDArray[np.int64], keys: NDArray[np.uint64]) -> Partial:
        if task.caller is not None:
            return task.each(
                self._row, lambda: zip(indices.tolist()), keys, self.columns, None, task.allocate
            )
        sizes = self.reader.row_bytes(indices)
        if sizes is not None:
            keys = keys[: max(1, int(np.searchsorted(np.cumsum(sizes), task.spec.max_bytes)))]

        def read(start: int, stop: int, allocate: Allocate) -> list[Values]:
            columns = read_rows(self.reader, indices[start:stop], allocate)
            # Rows that are read singly are kept while the next ones are read.
            return copied(columns) if stop - start == 1 and not is_built_in(self.reader) else columns

        return task.together(read, keys, task.allocate)


@dataclass(eq=False)
class ItemsOp(IndexedOp):
    """A user's object with `__getitem__`."""

    source: Any
    types: Sequence[np.dtype[Any]] | None = None
    worker_init: Callable[[int], None] | None = None

    def user_code(self) -> list[Any]:
        return [self.source]

    def function_names(self) -> tuple[str, ...]:
        return ("__getitem__",)

    @cached_property
    def _seeder(self) -> Seeder | None:
        return None if type(self.source) in (list, tuple, range, np.ndarray) else Seeder([self.source])

    def read(self, task: TaskContext, indices: NDArray[np.int64], keys: NDArray[np.uint64]) -> Partial:
        source, names, types = self.source, self.columns, self.types
        get = source.__getitem__
        if types is not None:
            get = then(get, lambda row: cast_row(row, names, types))
        return task.each(get, lambda: zip(indices.tolist()), keys, names, self._seeder, task.allocate)
