"""`split`: one part of a dataset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdpipe._ops.context import TaskContext
from mdpipe._ops.op import Length, Op
from mdpipe._ops.order import permute
from mdpipe._ops.rowwise import keep_rows
from mdpipe._plan.errors import Fatal
from mdpipe._plan.traits import Traits
from mdpipe._schedule.groups import Groups


@dataclass(eq=False)
class SubsetOp(Op):
    """Keeps the rows whose place in a fixed permutation falls within a range."""

    size: int
    key: int | None  # None: no permutation
    low: int
    high: int

    def traits(self) -> Traits:
        return Groups(one_to_one=False)

    def length(self, inputs: Sequence[Length]) -> Length:
        return self.high - self.low

    def fingerprint(self) -> Any:
        return [self.size, self.key, self.low, self.high]

    def run(self, task: TaskContext) -> None:
        places = np.array(task.spec.units, np.int64)
        if places[-1] >= self.size:
            raise Fatal(f"it has more than the {self.size} rows that were counted when it was split")
        places = places if self.key is None else permute(self.size, self.key, places)
        verdicts = (places >= self.low) & (places < self.high)
        for row_batch in task.rows():
            own = verdicts[task.units : task.units + row_batch.rows]
            keep_rows(task, row_batch, np.flatnonzero(own).tolist())
            task.add(None, row_batch.rows, own.astype(int).tolist())
