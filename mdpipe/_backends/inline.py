"""The in-process back end: a row at a time, on demand, in the caller's thread. It is the reference."""

from __future__ import annotations

import bdb
import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from mdpipe._backends.contract import Backend, Noted, Rows
from mdpipe._metrics.stats import OpStats, Stats
from mdpipe._ops.job import Host, Job, describe, perform
from mdpipe._ops.seeding import global_generators_kept, reachable
from mdpipe._plan.cursor import Cursor, Place
from mdpipe._plan.errors import Failure
from mdpipe._plan.flow import Flow
from mdpipe._plan.graph import Plan
from mdpipe._plan.stages import Stage, Task
from mdpipe._plan.streams import End, Slice
from mdpipe._plan.work import Outcome
from mdpipe._runtime import shipping
from mdpipe._runtime.messages import Lost
from mdpipe._transport import objects
from mdpipe._transport.block import Block


class InlineBackend(Backend):
    def __init__(self, plan: Plan, ops: Sequence[Any]) -> None:
        self._plan = plan
        self._sizes = {node.name: (node.workers or 1, node.depth or 1) for node in plan.stages}
        self._steps = 0
        self._rows = [0] * len(ops)
        self._checksum: object = None
        self.reship(ops)

    def refresh(self) -> bool:
        """Only the ops that keep state are copies."""
        before = self._checksum
        self._checksum = [shipping.checksum([op]) for op in self._given if op.keeps_state()]
        if before is None or before == self._checksum:
            return False
        self.reship(self._given)
        return True

    def reship(self, ops: Sequence[Any]) -> None:
        self._given = ops
        self._ops = [_fresh(op) if op.keeps_state() else op for op in ops]
        self._started: set[int] = set()
        for value in reachable(code for op in ops for code in op.user_code()):
            if isinstance(value, type) and (value.__module__ == "__main__" or "<" in value.__qualname__):
                objects.share_class(value)

    def start(self, cursor: Cursor, stop_epoch: int | None) -> None:
        ops = [_fresh(op) if node.stateful else op for node, op in zip(self._plan.stages, self._ops)]
        self._started -= {node.stage for node in self._plan.stages if node.stateful}
        self._host = Host(self._plan, ops, [0, 0], passes=(KeyboardInterrupt, bdb.BdbQuit))
        self._flow = Flow(self._plan, lambda chunk: None)
        for stage in self._flow.stages:
            stage.depth = 1
        self._flow.rewind(cursor, stop_epoch)

    def receive(self, noted: Noted) -> Rows | End | Failure | Lost:
        flow = self._flow
        with global_generators_kept():
            while True:
                item = flow.pull()
                notes, flow.notes = flow.notes, []
                noted(notes)
                if item is not None:
                    break
                if not self._run_one() and not flow.changed() and not flow.notes and not notes:
                    raise AssertionError("the pipeline has nothing to run, and nothing to give")
        if not isinstance(item, Slice):
            return item
        block: Block = item.chunk.body.select(*item.piece()[1:])
        item.drop()
        self._steps += block.rows
        return Rows(block.names, block.rows, zip(*[column.detached() for column in block.columns()]))

    def _run_one(self) -> bool:
        """The task nearest to the trainer, of the epoch being read."""
        for stage in reversed(self._flow.stages):
            task = stage.next_task(0)
            if task is not None and task.stream.pass_id[0] > self._flow.epoch:
                task.stream.put_back(task)
            elif task is not None:
                task.stream.finish(task, self._do(stage, task), 0)
                return True
        return False

    def _do(self, stage: Stage, task: Task) -> Outcome:
        node = stage.node
        if node.stage not in self._started:
            self._started.add(node.stage)
            try:
                self._host.ops[node.stage].start(0, 1)
            except Exception as error:
                return Outcome([], 0, failure=describe(node.name, error))
        job = Job(self._host, node, task.work(), np.empty)
        perform(job, lambda block: block)
        self._rows[node.stage] += sum(block.rows for block in job.blocks)
        return job.outcome([(block.rows, block.nbytes, (), block) for block in job.blocks])

    def supply(self, place: Place, items: list[Any]) -> None:
        self._flow.supply(place, items)

    def end_epoch(self, epoch: int) -> None:
        return

    def resize(self, name: str, workers: int | None, depth: int | None) -> None:
        self._sizes[name] = workers or self._sizes[name][0], depth or self._sizes[name][1]

    def stats(self) -> Stats:
        sizes = zip(self._sizes.items(), self._rows)
        return Stats(
            tuple(OpStats(name, *size, rows=rows) for (name, size), rows in sizes), steps=self._steps
        )

    def explain(self) -> str:
        return "Debug mode runs every op in this process, a row at a time, and measures nothing."

    def recover(self, lost: Lost) -> None:
        return

    def interrupt(self) -> None:
        return

    def close(self) -> None:
        vars(self).pop("_flow", None)


def _fresh(op: Any) -> Any:
    """A copy, as a new worker would get: the user's own object keeps the state that it was given in."""
    try:
        return shipping.copy_of(op)
    except Exception:
        return copy.copy(op)
