"""`map`: the user's functions and the built-in transforms, applied to each row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._ops.contracts import Allocate, Values
from mdpipe._ops.draws import Draws
from mdpipe._ops.job import Job, Partial, as_row
from mdpipe._ops.kernels import Chain, compile_chain, flatten, is_builtin
from mdpipe._ops.kernels.transform import call_in_order
from mdpipe._ops.rowwise import RowOp, describe_function, input_columns
from mdpipe._ops.seeding import Seeder
from mdpipe._transport.block import Block
from mdpipe._transport.columns import Column, Dense

_MAX_RAGGED_ROWS = 64  # compressed rows can grow a hundredfold, so a chunk of them is run in parts
_OVERRUN = 2  # past this many times a chunk's byte limit, rows that were begun are left for the next task


@dataclass(eq=False)
class MapOp(RowOp):
    operations: Sequence[Callable[..., Any]]
    inputs: tuple[str, ...] | None
    outputs: tuple[str, ...] | None
    worker_init: Callable[[int], None] | None = None
    _row_bytes: int = field(default=0, init=False)  # of the latest results

    def fingerprint(self) -> Any:
        return [self.inputs, self.outputs, [describe_function(each) for each in flatten(self.operations)]]

    def user_code(self) -> list[Any]:
        return [each for each in flatten(self.operations) if not is_builtin(each)]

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

    def run_block(self, job: Job, block: Block) -> None:
        inputs = self.inputs or block.names[:1]
        job.at = block.keys()[0].tolist()
        if min(self._seeder, default=len(self._segments)) >= len(self._segments) - 1:
            self._run_from(0, job, block, inputs, input_columns(block, inputs))
            return
        # Rows that a user's function has made are finished even past the byte limit, so start few enough.
        room = (job.work.max_bytes - job.nbytes) // self._row_bytes if self._row_bytes else 1
        block = block.slice(0, 1 if job.node.stateful else max(1, min(room, block.rows)))
        units, nbytes = job.units, job.nbytes
        self._run_from(0, job, block, inputs, input_columns(block, inputs))
        self._row_bytes = max(1, (job.nbytes - nbytes) // max(1, job.units - units))

    def _run_from(
        self, number: int, job: Job, block: Block, inputs: tuple[str, ...], columns: list[Column]
    ) -> None:
        """Take rows from the front of `columns` through the segment of this number, and all later ones."""
        segment, outputs = self._segments[number], self.outputs or inputs
        last = number == len(self._segments) - 1
        called = number > min(self._seeder, default=number)  # stopping would waste a user's function's calls
        while True:
            keys, before = block.keys(), job.units
            if isinstance(segment, Chain):
                done = _run_chain(job, segment, columns, keys, job.allocate if last else np.empty, number)
            else:
                deadline, job.deadline = job.deadline, math.inf if called else job.deadline
                names = outputs if last else None
                done = _run_functions(job, segment, self._seeder[number], columns, keys, names, number)
                job.deadline = deadline
            if done.rows and last:
                as_row(tuple(done.columns), outputs)
                job.add(block.slice(0, done.rows).replace(inputs, outputs, done.columns), done.rows)
            elif done.rows:
                self._run_from(number + 1, job, block.slice(0, done.rows), inputs, done.columns)
            if job.units - before < done.rows or job.failure is not None or job.bad:
                return
            if done.error is not None:
                job.fail_unit(done.error, keys[done.rows])
                return
            if not called or done.rows == block.rows or job.nbytes > _OVERRUN * job.work.max_bytes:
                return
            columns = [column.slice(done.rows, block.rows) for column in columns]
            block = block.slice(done.rows, block.rows)


def _run_chain(
    job: Job, chain: Chain, columns: list[Column], keys: NDArray[np.uint64], allocate: Allocate, salt: int
) -> Partial:
    if not all(isinstance(column, Dense) for column in columns):
        keys = keys[: max(_MAX_RAGGED_ROWS, job.node.align)]
    hashes = job.hashes(keys, salt) if any(step.draws for step in chain.steps) else keys[:, 0]

    def run(start: int, stop: int, allocate: Allocate) -> list[Values]:
        values = [column.slice(start, stop).values() for column in columns]
        return chain.run(values, Draws(hashes[start:stop]), allocate)

    return job.together(run, keys, allocate)


def _run_functions(
    job: Job,
    functions: list[Any],
    seeder: Seeder,
    columns: list[Column],
    keys: NDArray[np.uint64],
    outputs: Sequence[str] | None,
    salt: int,
) -> Partial:
    """Without `outputs`, built-ins follow, and the first result shows how many values they get."""
    call = functions[0] if len(functions) == 1 else lambda *values: call_in_order(functions, values)
    # What an earlier segment made is this job's own, and needs no second copy.
    own = salt > 0 and all(isinstance(c, Dense) and c.array.flags.writeable for c in columns)
    own = own and not job.may_redo(seeder, len(keys))

    def rows() -> Iterator[tuple[Any, ...]]:
        return zip(*[column.views() if own else column.copies() for column in columns])

    allocate = np.empty if outputs is None else job.allocate
    return job.each(call, rows, keys, outputs, seeder, allocate, salt)
