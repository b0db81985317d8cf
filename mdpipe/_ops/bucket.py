"""`bucket_batch_by_length`: batches of rows of similar length."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mdpipe._ops.batching import Collator, PadInfo
from mdpipe._ops.buffered import Arrangement, Buffer, Row
from mdpipe._ops.keys import HASH, INDEX
from mdpipe._ops.rowwise import describe_function
from mdpipe._ops.variable_batch import BufferedBatchOp
from mdpipe._plan.errors import Fatal
from mdpipe._seeding.draws import combine
from mdpipe._seeding.seeder import Seeder


@dataclass(eq=False)
class BucketOp(BufferedBatchOp):
    columns: tuple[str, ...]
    boundaries: Sequence[int]
    sizes: Sequence[int]
    measure: Callable[..., Any] | None
    pad_to_boundary: bool
    drop_remainder: bool
    collator: Collator
    _giving: int = field(default=0, init=False)  # the bucket of the batch being assembled

    def fingerprint(self) -> Any:
        settings = [self.columns, self.boundaries, self.sizes, self.pad_to_boundary, self.drop_remainder]
        return [*settings, self.measure and describe_function(self.measure), self.collator.fingerprint()]

    def user_code(self) -> list[Any]:
        return [self.measure]

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder([self.measure])

    def _bucket(self, state: Buffer, row: Row) -> int:
        state.task.at = row.key
        values = [row.value(name) for name in self.columns]
        if self.measure is None:
            return bisect_right(self.boundaries, 0 if values[0] is None else len(values[0]))
        state.task.enter(combine(row.key[HASH], *state.task.node.rng_id), row.key[INDEX], self._seeder)
        views = [value.view() if isinstance(value, np.ndarray) else value for value in values]
        for view in views:
            if isinstance(view, np.ndarray):
                view.flags.writeable = False
        return bisect_right(self.boundaries, int(self.measure(*views)))

    def arrange(self, state: Buffer) -> Arrangement:
        (port,) = state.ports
        buckets: list[list[int]] = [[] for _ in self.sizes]
        holes: list[int] = []
        while port.ids or (yield from port.wait()):
            name = port.ids.popleft()
            if not state.rows[name].names:
                holes.append(name)
                continue
            bucket = self._bucket(state, state.rows[name])
            buckets[bucket].append(name)
            if len(buckets[bucket]) == self.sizes[bucket]:
                self._giving = bucket
                yield buckets[bucket] + holes, 0
                buckets[bucket], holes = [], []
        for bucket, ids in enumerate(() if self.drop_remainder else buckets):
            if ids:
                self._giving = bucket
                yield ids, 0

    def pad_info(self, state: Buffer, rows: list[Row]) -> PadInfo | None:
        given = self.collator.pad_info
        if not self.pad_to_boundary or not given:
            return None
        bucket = self._bucket(state, rows[0]) if state.replaying else self._giving
        if bucket == len(self.boundaries):
            raise Fatal("with pad_to_bucket_boundary, every row must be shorter than the last boundary")
        size = self.boundaries[bucket] - 1
        return {
            name: (shape and [size if each is None else each for each in shape], fill)
            for name, (shape, fill) in given.items()
        }
