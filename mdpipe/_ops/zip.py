"""`zip`: the columns of several inputs, side by side."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from mdpipe._ops.job import Job
from mdpipe._ops.op import Length, Op


class ZipOp(Op):
    def length(self, inputs: Sequence[Length]) -> Length:
        known = [length for length in inputs if length is not None]
        return min(known) if len(known) == len(inputs) else None

    def run(self, job: Job) -> None:
        ports = [deque(job.rows(port)) for port in range(len(job.inputs))]
        while all(ports):
            rows = min(port[0].rows for port in ports)
            fronts = [port.popleft() for port in ports]
            for port, front in zip(ports, fronts):
                if front.rows > rows:
                    port.appendleft(front.slice(rows, front.rows))
            joined, *others = [front.slice(0, rows) for front in fronts]
            hole = next((block for block in (joined, *others) if not block.names), None)
            job.at = joined.keys()[0].tolist()
            for other in others:
                joined = joined.join(other)
            job.add(joined if hole is None else hole, rows)
