"""`map`: the user's functions and the built-in transforms, applied to each row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._calls.coroutines import in_order
from mdpipe._kernels import Chain, compile_chain, flatten, is_builtin
from mdpipe._ops.context import Partial, TaskContext, as_row
from mdpipe._ops.keys import HASH
from mdpipe._ops.rowwise import RowOp, describe_function, input_columns
from mdpipe._ops.timing import PartTimer, distinct, timed
from mdpipe._plan.traits import Traits
from mdpipe._schedule.groups import Groups
from mdpipe._seeding.draws import Draws
from mdpipe._seeding.seeder import Seeder
from mdpipe._shm.columns import Allocate, Column, Dense, Values
from mdpipe._shm.row_batch import RowBatch

_MAX_RAGGED_ROWS = 64  # compressed rows can grow a hundredfold, so a chunk of them is run in parts
_OVERRUN = 2  # past this many times a chunk's byte limit, rows that were begun are left for the next task


@dataclass(eq=False)
class MapOp(RowOp):
    operations: Sequence[Callable[..., Any]]
    inputs: tuple[str, ...] | None
    outputs: tuple[str, ...] | None
    worker_init: Callable[[int], None] | None = None
    _row_bytes: int = field(default=0, init=False)  # of the latest results
    stateful: bool = False

    def traits(self) -> Traits:
        return Groups(fallible=True, sequential=self.stateful, stateful=self.stateful)

    @property
    def row_wise(self) -> bool:  # type: ignore[override]
        return not self.stateful

    def fingerprint(self) -> Any:
        return [self.inputs, self.outputs, [describe_function(each) for each in flatten(self.operations)]]

    def user_code(self) -> list[Any]:
        return [each for each in flatten(self.operations) if not is_builtin(each)]

    def function_names(self) -> tuple[str, ...]:
        """Each of the user's functions. Built-in transforms that are compiled together are one part."""
        names: list[str] = []
        for builtin, run in groupby(flatten(self.operations), is_builtin):
            found = [type(each).__name__ if builtin else describe_function(each) for each in run]
            names += ["+".join(found)] if builtin else found
        return distinct(names) if self.user_code() else ()

    @cached_property
    def _first_parts(self) -> list[int]:
        """Each segment's place in `function_names`, and then their number."""
        return [0, *accumulate(1 if isinstance(each, Chain) else len(each) for each in self._segments)]

    @cached_property
    def _timer(self) -> PartTimer:
        return PartTimer(self._first_parts[-1])

    @cached_property
    def _segments(self) -> list[Chain | list[Any]]:
        """Runs of built-in transforms, compiled, and runs of the user's functions."""
        runs = [(builtin, list(run)) for builtin, run in groupby(flatten(self.operations), is_builtin)]
        return [compile_chain(run) if builtin else run for builtin, run in runs]

    @cached_property
    def _seeder(self) -> dict[int, Seeder]:
        """By the number of the segment."""
        return {n: Seeder(each) for n, each in enumerate(self._segments) if not isinstance(each, Chain)}

    def prepare(self) -> None:
        for segment in self._segments:
            if isinstance(segment, Chain):
                segment.prepare()
        super().prepare()

    def run(self, task: TaskContext) -> None:
        with self._timer.sampling(task):
            super().run(task)

    def run_rows(self, task: TaskContext, row_batch: RowBatch) -> None:
        inputs = self.inputs or row_batch.names[:1]
        task.at = row_batch.keys()[0].tolist()
        if min(self._seeder, default=len(self._segments)) >= len(self._segments) - 1:
            self._run_from(0, task, row_batch, inputs, input_columns(row_batch, inputs))
            return
        # Rows that a user's function has made are finished even past the byte limit, so start few enough.
        room = (task.spec.max_bytes - task.nbytes) // self._row_bytes if self._row_bytes else 1
        row_batch = row_batch.slice(0, 1 if task.node.traits.stateful else max(1, min(room, row_batch.rows)))
        units, nbytes = task.units, task.nbytes
        self._run_from(0, task, row_batch, inputs, input_columns(row_batch, inputs))
        self._row_bytes = max(1, (task.nbytes - nbytes) // max(1, task.units - units))

    def _run_from(
        self,
        number: int,
        task: TaskContext,
        row_batch: RowBatch,
        inputs: tuple[str, ...],
        columns: list[Column],
    ) -> None:
        """Take rows from the front of `columns` through the segment of this number, and all later ones."""
        segment, outputs = self._segments[number], self.outputs or inputs
        last = number == len(self._segments) - 1
        # Once a user's function has made these rows, stopping early would mean calling it on them again.
        called = number > min(self._seeder, default=number)
        parts = [_run_chain] if isinstance(segment, Chain) else segment
        parts_timed = timed(task, parts, self._first_parts[number])
        while True:
            keys, before, bad = row_batch.keys(), task.units, len(task.bad)
            if isinstance(segment, Chain):
                allocate = task.allocate if last else np.empty
                done = parts_timed[0](task, segment, columns, keys, allocate, number)
            else:
                deadline, task.deadline = task.deadline, math.inf if called else task.deadline
                names = outputs if last else None
                done = _run_functions(task, parts_timed, self._seeder[number], columns, keys, names, number)
                task.deadline = deadline
            if done.rows and last:
                as_row(tuple(done.columns), outputs)
                task.add(row_batch.slice(0, done.rows).replace(inputs, outputs, done.columns), done.rows)
            elif done.rows:
                self._run_from(number + 1, task, row_batch.slice(0, done.rows), inputs, done.columns)
            if task.units - before < done.rows or task.failure is not None or len(task.bad) > bad:
                return
            if done.error is not None:
                task.fail_unit(done.error, keys[done.rows])
                return
            if not called or done.rows == row_batch.rows or task.nbytes > _OVERRUN * task.spec.max_bytes:
                return
            columns = [column.slice(done.rows, row_batch.rows) for column in columns]
            row_batch = row_batch.slice(done.rows, row_batch.rows)


def _run_chain(
    task: TaskContext,
    chain: Chain,
    columns: list[Column],
    keys: NDArray[np.uint64],
    allocate: Allocate,
    salt: int,
) -> Partial:
    if not all(isinstance(column, Dense) for column in columns):
        keys = keys[: max(_MAX_RAGGED_ROWS, task.node.align)]
    hashes = task.hashes(keys, salt) if any(step.draws for step in chain.steps) else keys[:, HASH]

    def run(start: int, stop: int, allocate: Allocate) -> list[Values]:
        values = [column.slice(start, stop).values() for column in columns]
        return chain.run(values, Draws(hashes[start:stop]), allocate)

    return task.together(run, keys, allocate)


def _run_functions(
    task: TaskContext,
    functions: Sequence[Any],
    seeder: Seeder,
    columns: list[Column],
    keys: NDArray[np.uint64],
    outputs: Sequence[str] | None,
    salt: int,
) -> Partial:
    """Without `outputs`, built-ins follow, and the first result shows how many values they get."""
    call = in_order(functions)
    # What an earlier segment made is this task's own, and needs no second copy.
    own = salt > 0 and all(isinstance(c, Dense) and c.array.flags.writeable for c in columns)
    own = own and not task.may_redo(seeder, len(keys))

    def rows() -> Iterator[tuple[Any, ...]]:
        return zip(*[column.views() if own else column.copies() for column in columns])

    allocate = np.empty if outputs is None else task.allocate
    return task.each(call, rows, keys, outputs, seeder, allocate, salt)
