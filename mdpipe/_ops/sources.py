"""The ops that read rows by index."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._ops.contracts import IndexedReader
from mdpipe._ops.draws import combine, keyed
from mdpipe._ops.job import Job, Partial, as_row
from mdpipe._ops.op import Length, Op
from mdpipe._ops.order import Selection
from mdpipe._ops.seeding import Seeder
from mdpipe._transport import promotion
from mdpipe._transport.block import Block


def source_keys(job: Job, positions: NDArray[np.int64], indices: NDArray[np.int64]) -> NDArray[np.uint64]:
    keys = np.empty((len(positions), 4), np.uint64)
    keys[:, 0] = keyed(combine(job.pass_key(), job.node.salt[0]), positions)
    keys[:, 1] = job.node.stage
    keys[:, 2] = positions
    keys[:, 3] = indices
    return keys


def cast_row(row: Any, names: Sequence[str], types: Sequence[np.dtype[Any]]) -> tuple[Any, ...]:
    return tuple(promotion.cast(value, dtype) for value, dtype in zip(as_row(row, names), types))


@dataclass(eq=False)
class IndexedOp(Op):
    columns: tuple[str, ...]
    size: int
    selection: Selection | None  # None: the trainer supplies the indices
    fed_length: int | None

    @abstractmethod
    def read(self, job: Job, indices: NDArray[np.int64], keys: NDArray[np.uint64]) -> Partial: ...

    def length(self, inputs: Sequence[Length]) -> Length:
        return self.fed_length if self.selection is None else self.selection.length

    def fingerprint(self) -> Any:
        order = self.selection and [self.selection.order.describe(), self.selection.num_samples]
        return [self.columns, self.size, order]

    def run(self, job: Job) -> None:
        units = job.work.units
        positions = np.arange(units.start, units.stop) if isinstance(units, range) else np.array(units)
        if self.selection is None:
            indices = np.array(job.work.detail, np.int64)
        else:
            positions = self.selection.positions(positions)
            # The same key for every source, so that zipped sources of one length stay paired.
            indices = self.selection.indices(job.pass_key(), positions)
        keys = source_keys(job, positions, indices)
        job.at = keys[0].tolist()
        done = self.read(job, indices, keys)
        if done.rows:
            job.add(Block.of(keys[: done.rows], self.columns, done.columns), done.rows)
        if done.error is not None:
            job.fail_unit(done.error, keys[done.rows])


@dataclass(eq=False)
class ReaderOp(IndexedOp):
    reader: IndexedReader

    def fingerprint(self) -> Any:
        return [*super().fingerprint(), self.reader.fingerprint()]

    def prepare(self) -> None:
        self.reader.prepare()

    def locate(self, position: int, index: int) -> str | None:
        return self.reader.locate(index)

    def read(self, job: Job, indices: NDArray[np.int64], keys: NDArray[np.uint64]) -> Partial:
        sizes = self.reader.row_bytes(indices)
        if sizes is not None:
            keys = keys[: max(1, int(np.searchsorted(np.cumsum(sizes), job.work.max_bytes)))]
        return job.together(
            lambda a, b, allocate: self.reader.read(indices[a:b], allocate), keys, job.allocate
        )


@dataclass(eq=False)
class ItemsOp(IndexedOp):
    """A user's object with `__getitem__`."""

    source: Any
    types: Sequence[np.dtype[Any]] | None = None
    worker_init: Callable[[int], None] | None = None

    def user_code(self) -> list[Any]:
        return [self.source]

    @cached_property
    def _seeder(self) -> Seeder | None:
        return None if type(self.source) in (list, tuple, range, np.ndarray) else Seeder([self.source])

    def read(self, job: Job, indices: NDArray[np.int64], keys: NDArray[np.uint64]) -> Partial:
        source, names, types = self.source, self.columns, self.types
        get = source.__getitem__ if types is None else lambda index: cast_row(source[index], names, types)
        return job.each(get, lambda: zip(indices.tolist()), keys, names, self._seeder, job.allocate)
