"""What the ops that work on each row alone have in common."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from mdpipe._kernels import is_builtin
from mdpipe._ops.context import TaskContext
from mdpipe._ops.op import Op
from mdpipe._plan.errors import Fatal
from mdpipe._shm.columns import Column
from mdpipe._shm.row_batch import RowBatch

_BY_REFERENCE_ROW_BYTES = 32 << 10


class RowOp(Op):
    def run(self, task: TaskContext) -> None:
        for row_batch in task.rows():
            while row_batch.rows:
                if task.units and task.is_full():
                    return
                before = task.units
                if row_batch.names:
                    self.run_rows(task, row_batch)
                else:
                    task.add(row_batch, row_batch.rows)
                if task.failure is not None:
                    return
                if task.units - before == row_batch.rows:
                    break
                row_batch = row_batch.slice(task.units - before, row_batch.rows)

    def run_rows(self, task: TaskContext, row_batch: RowBatch) -> None:
        """Do at least one row from the front."""
        raise NotImplementedError


def input_columns(row_batch: RowBatch, names: Sequence[str]) -> list[Column]:
    try:
        return [row_batch.column(name) for name in names]
    except ValueError as error:
        raise Fatal(str(error)) from None


def split_groups(row_batches: Iterable[RowBatch], size: int) -> Iterator[list[RowBatch]]:
    """Row batches cut again into groups of `size` rows; the last may be short."""
    group: list[RowBatch] = []
    room = size
    for row_batch in row_batches:
        start = 0
        while start < row_batch.rows:
            stop = min(row_batch.rows, start + room)
            group.append(row_batch.slice(start, stop))
            room, start = room - (stop - start), stop
            if not room:
                yield group
                group, room = [], size
    if group:
        yield group


def keep_rows(task: TaskContext, row_batch: RowBatch, kept: list[int]) -> None:
    """Add some rows to the task's output. Small ones are copied together; large ones stay in place."""
    if 0 < len(kept) < row_batch.rows and row_batch.nbytes < _BY_REFERENCE_ROW_BYTES * row_batch.rows:
        task.add(row_batch.take(kept), 0)
        return
    for _, run in groupby(enumerate(kept), lambda pair: pair[1] - pair[0]):
        rows = [row for _, row in run]
        task.add(row_batch.slice(rows[0], rows[-1] + 1), 0)


def describe_function(function: Any) -> str:
    """Stable between runs, for fingerprints."""
    if is_builtin(function):
        return repr(function)
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
