"""`zip`: the columns of several inputs, side by side."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from mdpipe._ops.context import TaskContext
from mdpipe._ops.op import Length, Op
from mdpipe._plan.traits import Traits
from mdpipe._schedule.groups import Groups


class ZipOp(Op):
    def traits(self) -> Traits:
        return Groups()

    def length(self, inputs: Sequence[Length]) -> Length:
        known = [length for length in inputs if length is not None]
        return min(known) if len(known) == len(inputs) else None

    def run(self, task: TaskContext) -> None:
        ports = [deque(task.rows(port)) for port in range(len(task.inputs))]
        while all(ports):
            rows = min(port[0].rows for port in ports)
            fronts = [port.popleft() for port in ports]
            for port, front in zip(ports, fronts):
                if front.rows > rows:
                    port.appendleft(front.slice(rows, front.rows))
            joined, *others = [front.slice(0, rows) for front in fronts]
            hole = next((row_batch for row_batch in (joined, *others) if not row_batch.names), None)
            task.at = joined.keys()[0].tolist()
            for other in others:
                joined = joined.join(other)
            task.add(joined if hole is None else hole, rows)
