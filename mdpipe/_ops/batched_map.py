"""`map(batched=True)`: a function applied to groups of rows."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mdpipe._ops.job import Fatal, Job, as_row
from mdpipe._ops.kernels.transform import call_in_order
from mdpipe._ops.op import Op
from mdpipe._ops.rowwise import describe_function, input_columns, split_groups
from mdpipe._ops.seeding import Seeder
from mdpipe._transport.block import Block
from mdpipe._transport.builder import column_of


@dataclass(eq=False)
class BatchedMapOp(Op):
    """The function takes a list for each input column, and returns as long a list for each output."""

    operations: Sequence[Callable[..., Any]]
    inputs: tuple[str, ...] | None
    outputs: tuple[str, ...] | None
    worker_init: Callable[[int], None] | None = None

    def fingerprint(self) -> Any:
        return [self.inputs, self.outputs, [describe_function(each) for each in self.operations]]

    def user_code(self) -> list[Any]:
        return list(self.operations)

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder(self.operations)

    def run(self, job: Job) -> None:
        for group in split_groups(job.rows(), job.node.group):
            good = [block for block in group if block.names]
            try:
                results = deque(self._call(job, good)) if good else deque[Block]()
                blocks = [results.popleft() if block.names else block for block in group]
            except job.host.passes:
                raise
            except BaseException as error:
                blocks = self._singly(job, group, error)
            for block in blocks:
                job.add(block, 0)
            job.add(None, 1, [sum(block.rows for block in blocks)])
            if job.is_full():
                return

    def _call(self, job: Job, blocks: list[Block]) -> list[Block]:
        inputs = self.inputs or blocks[0].names[:1]
        outputs = self.outputs or inputs
        keys, rows = blocks[0].keys()[:1], sum(block.rows for block in blocks)
        job.at = keys[0].tolist()
        columns = zip(*[input_columns(block, inputs) for block in blocks])
        lists = tuple([value for column in pieces for value in column.copies()] for pieces in columns)
        job.enter(int(job.hashes(keys, rows)[0]), int(keys[0, 3]), self._seeder)
        results = as_row(call_in_order(self.operations, lists), outputs)
        if any(not hasattr(values, "__len__") or len(values) != rows for values in results):
            raise Fatal(f"a batched function must return one value for each of its {rows} rows")
        made = [column_of(values, job.max_row_bytes) for values in results]
        done, start = [], 0
        for block in blocks:
            done.append(block.replace(inputs, outputs, [c.slice(start, start + block.rows) for c in made]))
            start += block.rows
        return done

    def _singly(self, job: Job, group: list[Block], error: BaseException) -> list[Block]:
        """Find the rows at fault. If none fails alone, the group as a whole is to blame."""
        if isinstance(error, Fatal) or job.node.stateful:
            raise error
        blocks, known = [], len(job.bad)
        for (row,) in split_groups(group, 1):
            try:
                blocks += self._call(job, [row]) if row.names else [row]
            except job.host.passes:
                raise
            except BaseException as own:
                hole = job.reject(own, row.keys()[0])
                blocks += [] if hole is None else [hole]
                if job.failure is not None:
                    return blocks
        if len(job.bad) == known:
            job.at = group[0].keys()[0].tolist()
            raise error
        return blocks
