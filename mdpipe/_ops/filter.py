"""`filter`: the rows for which a predicate holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mdpipe._ops.job import Job
from mdpipe._ops.op import ENDLESS, Length
from mdpipe._ops.rowwise import RowOp, describe_function, input_columns, keep_rows
from mdpipe._ops.seeding import Seeder
from mdpipe._transport.block import Block


@dataclass(eq=False)
class FilterOp(RowOp):
    predicate: Callable[..., Any]
    inputs: tuple[str, ...] | None

    def length(self, inputs: Sequence[Length]) -> Length:
        return ENDLESS if inputs[0] == ENDLESS else None

    def fingerprint(self) -> Any:
        return [self.inputs, describe_function(self.predicate)]

    def user_code(self) -> list[Any]:
        return [self.predicate]

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder([self.predicate])

    def run_block(self, job: Job, block: Block) -> None:
        keys, predicate = block.keys(), self.predicate
        job.at = keys[0].tolist()
        columns = input_columns(block, self.inputs or block.names)
        done = job.each(
            lambda *values: bool(predicate(*values)),
            lambda: zip(*[column.copies() for column in columns]),
            keys,
            ["keep"],
            self._seeder,
            np.empty,
        )
        if done.rows:
            verdicts = np.asarray(done.columns[0].values())
            keep_rows(job, block.slice(0, done.rows), np.flatnonzero(verdicts).tolist())
            job.add(None, done.rows, verdicts.astype(int).tolist())
        if done.error is not None:
            job.fail_unit(done.error, keys[done.rows])
