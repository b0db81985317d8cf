"""`split`: one part of a dataset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdpipe._ops.job import Fatal, Job
from mdpipe._ops.op import Length, Op
from mdpipe._ops.order import permute
from mdpipe._ops.rowwise import keep_rows


@dataclass(eq=False)
class SplitOp(Op):
    """Keeps the rows whose place in a fixed permutation falls within a range."""

    size: int
    key: int | None  # None: no permutation
    low: int
    high: int

    def length(self, inputs: Sequence[Length]) -> Length:
        return self.high - self.low

    def fingerprint(self) -> Any:
        return [self.size, self.key, self.low, self.high]

    def run(self, job: Job) -> None:
        places = np.array(job.work.units, np.int64)
        if places[-1] >= self.size:
            raise Fatal(f"it has more than the {self.size} rows that were counted when it was split")
        places = places if self.key is None else permute(self.size, self.key, places)
        verdicts = (places >= self.low) & (places < self.high)
        for block in job.rows():
            own = verdicts[job.units : job.units + block.rows]
            keep_rows(job, block, np.flatnonzero(own).tolist())
            job.add(None, block.rows, own.astype(int).tolist())
