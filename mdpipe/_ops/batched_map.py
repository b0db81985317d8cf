"""`map(batched=True)`: a function applied to groups of rows."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mdpipe._calls.coroutines import in_order
from mdpipe._ops.context import TaskContext, as_row
from mdpipe._ops.keys import INDEX
from mdpipe._ops.op import Op
from mdpipe._ops.rowwise import describe_function, input_columns, split_groups
from mdpipe._ops.timing import PartTimer, distinct, timed
from mdpipe._plan.errors import Fatal
from mdpipe._plan.traits import Traits
from mdpipe._schedule.groups import Groups
from mdpipe._seeding.seeder import Seeder
from mdpipe._shm.builder import column_of
from mdpipe._shm.row_batch import RowBatch


@dataclass(eq=False)
class BatchedMapOp(Op):
    """The function takes a list for each input column, and returns as long a list for each output."""

    operations: Sequence[Callable[..., Any]]
    inputs: tuple[str, ...] | None
    outputs: tuple[str, ...] | None
    worker_init: Callable[[int], None] | None = None
    stateful: bool = False
    group: int = 1

    def traits(self) -> Traits:
        return Groups(
            group=self.group,
            one_to_one=False,
            keeps_count=True,
            fallible=True,
            sequential=self.stateful,
            stateful=self.stateful,
        )

    @property
    def row_wise(self) -> bool:  # type: ignore[override]
        return not self.stateful

    def fingerprint(self) -> Any:
        return [self.inputs, self.outputs, [describe_function(each) for each in self.operations]]

    def user_code(self) -> list[Any]:
        return list(self.operations)

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder(self.operations)

    def function_names(self) -> tuple[str, ...]:
        return distinct([describe_function(each) for each in self.operations])

    @cached_property
    def _timer(self) -> PartTimer:
        return PartTimer(len(self.operations))

    def run(self, task: TaskContext) -> None:
        with self._timer.sampling(task):
            self._run_groups(task)

    def _run_groups(self, task: TaskContext) -> None:
        groups = list(split_groups(task.rows(), task.node.traits.group))
        goods = ([row_batch for row_batch in group if row_batch.names] for group in groups)
        calls = (self._arguments(task, good) for good in goods if good)
        task.run_ahead(in_order(timed(task, self.operations)), calls, self._seeder)
        for group in groups:
            good = [row_batch for row_batch in group if row_batch.names]
            try:
                results = deque(self._call(task, good)) if good else deque[RowBatch]()
                row_batches = [results.popleft() if row_batch.names else row_batch for row_batch in group]
            except task.host.passes:
                raise
            except BaseException as error:
                row_batches = self._singly(task, group, error)
            for row_batch in row_batches:
                task.add(row_batch, 0)
            task.add(None, 1, [sum(row_batch.rows for row_batch in row_batches)])
            if task.is_full():
                return

    def _arguments(self, task: TaskContext, row_batches: list[RowBatch]) -> tuple[Sequence[Any], int, int]:
        """A group's lists of values, its key, and its first row."""
        inputs = self.inputs or row_batches[0].names[:1]
        keys, rows = row_batches[0].keys()[:1], sum(row_batch.rows for row_batch in row_batches)
        columns = zip(*[input_columns(row_batch, inputs) for row_batch in row_batches])
        lists = [[value for column in pieces for value in column.copies()] for pieces in columns]
        return lists, int(task.hashes(keys, rows)[0]), int(keys[0, INDEX])

    def _call(self, task: TaskContext, row_batches: list[RowBatch]) -> list[RowBatch]:
        inputs = self.inputs or row_batches[0].names[:1]
        outputs, rows = self.outputs or inputs, sum(row_batch.rows for row_batch in row_batches)
        task.at = row_batches[0].keys()[0].tolist()
        lists, key, index = self._arguments(task, row_batches)
        task.enter(key, index, self._seeder)
        result = task.call(in_order(timed(task, self.operations)), lists, self._seeder)
        results = as_row(result if isinstance(result, tuple) else (result,), outputs)
        if any(not hasattr(values, "__len__") or len(values) != rows for values in results):
            raise Fatal(f"a batched function must return one value for each of its {rows} rows")
        made = [column_of(values, task.max_row_bytes) for values in results]
        done, start = [], 0
        for row_batch in row_batches:
            done.append(
                row_batch.replace(inputs, outputs, [c.slice(start, start + row_batch.rows) for c in made])
            )
            start += row_batch.rows
        return done

    def _singly(self, task: TaskContext, group: list[RowBatch], error: BaseException) -> list[RowBatch]:
        """Find the rows at fault. If none fails alone, the group as a whole is to blame."""
        if isinstance(error, Fatal) or task.node.traits.stateful:
            raise error
        row_batches, known = [], len(task.bad)
        for (row,) in split_groups(group, 1):
            try:
                row_batches += self._call(task, [row]) if row.names else [row]
            except task.host.passes:
                raise
            except BaseException as own:
                hole = task.reject(own, row.keys()[0])
                row_batches += [] if hole is None else [hole]
                if task.failure is not None:
                    return row_batches
        if len(task.bad) == known:
            task.at = group[0].keys()[0].tolist()
            raise error
        return row_batches
