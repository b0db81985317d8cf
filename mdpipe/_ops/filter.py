"""`filter`: the rows for which a predicate holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mdpipe._ops.context import TaskContext
from mdpipe._ops.op import ENDLESS, Length
from mdpipe._ops.rowwise import RowOp, describe_function, input_columns, keep_rows
from mdpipe._plan.traits import Traits
from mdpipe._schedule.groups import Groups
from mdpipe._seeding.seeder import Seeder
from mdpipe._shm.row_batch import RowBatch


@dataclass(eq=False)
class FilterOp(RowOp):
    predicate: Callable[..., Any]
    inputs: tuple[str, ...] | None

    def traits(self) -> Traits:
        return Groups(one_to_one=False, fallible=True)

    def length(self, inputs: Sequence[Length]) -> Length:
        return ENDLESS if inputs[0] == ENDLESS else None

    def fingerprint(self) -> Any:
        return [self.inputs, describe_function(self.predicate)]

    def user_code(self) -> list[Any]:
        return [self.predicate]

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder([self.predicate])

    def run_rows(self, task: TaskContext, row_batch: RowBatch) -> None:
        keys, predicate = row_batch.keys(), self.predicate
        task.at = keys[0].tolist()
        columns = input_columns(row_batch, self.inputs or row_batch.names)
        done = task.each(
            lambda *values: bool(predicate(*values)),
            lambda: zip(*[column.copies() for column in columns]),
            keys,
            ["keep"],
            self._seeder,
            np.empty,
        )
        if done.rows:
            verdicts = np.asarray(done.columns[0].values())
            keep_rows(task, row_batch.slice(0, done.rows), np.flatnonzero(verdicts).tolist())
            task.add(None, done.rows, verdicts.astype(int).tolist())
        if done.error is not None:
            task.fail_unit(done.error, keys[done.rows])
