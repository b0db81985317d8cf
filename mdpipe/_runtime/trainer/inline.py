"""The in-process back end: a row at a time, on demand, in the caller's thread. It is the reference."""

from __future__ import annotations

import bdb
import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from mdpipe._metrics.stats import OpStats, Stats
from mdpipe._ops.context import Host, TaskContext, describe, perform
from mdpipe._ops.op import Op
from mdpipe._plan.errors import Failure
from mdpipe._plan.plan import Plan
from mdpipe._runtime.messages import Lost
from mdpipe._runtime.shipping import packing
from mdpipe._runtime.trainer.backend import Backend, OnNotices, Rows
from mdpipe._runtime.trainer.inherited import share_classes
from mdpipe._schedule.op_run import End, Slice
from mdpipe._schedule.resume import Cursor, RunId
from mdpipe._schedule.scheduler import Scheduler
from mdpipe._schedule.stage import Stage, Task
from mdpipe._schedule.task import TaskResult
from mdpipe._seeding.seeder import global_generators_kept
from mdpipe._shm.row_batch import RowBatch


class InlineBackend(Backend):
    def __init__(self, plan: Plan, ops: Sequence[Op]) -> None:
        self._plan = plan
        self._sizes = {node.name: (node.pool.workers or 1, node.pool.depth or 1) for node in plan.stages}
        self._steps = 0
        self._rows = [0] * len(ops)
        self._retries = [0] * len(ops)
        self._checksum: object = None
        self.reship(ops)

    def refresh(self) -> bool:
        """Only an op that keeps state can be out of date: the others are not copies."""
        before = self._checksum
        self._checksum = [packing.checksum([op]) for op in self._given if op.keeps_state()]
        if before is None or before == self._checksum:
            return False
        self.reship(self._given)
        return True

    def reship(self, ops: Sequence[Op]) -> None:
        self._given = ops
        self._ops = [_fresh(op) if op.keeps_state() else op for op in ops]
        self._started: set[int] = set()
        share_classes(ops)

    def start(self, cursor: Cursor, stop_epoch: int | None) -> None:
        ops = [_fresh(op) if node.traits.stateful else op for node, op in zip(self._plan.stages, self._ops)]
        self._started -= {node.stage for node in self._plan.stages if node.traits.stateful}
        self._host = Host(self._plan, ops, [0, 0], passes=(KeyboardInterrupt, bdb.BdbQuit))
        self._scheduler = Scheduler(self._plan, lambda chunk: None)
        for stage in self._scheduler.stages:
            stage.depth = stage.concurrency = 1
            stage.chunk_units = self._plan.settings.chunk_units or 1
        self._scheduler.rewind(cursor, stop_epoch)

    def receive(self, on_notices: OnNotices) -> Rows | End | Failure | Lost:
        scheduler = self._scheduler
        with global_generators_kept():
            while True:
                item = scheduler.pull()
                notices = scheduler.take_notices()
                on_notices(notices)
                if item is not None:
                    break
                if not self._run_one() and not scheduler.changed() and not scheduler.notices and not notices:
                    raise AssertionError("the pipeline has nothing to run, and nothing to give")
        if not isinstance(item, Slice):
            return item
        body, start, stop, edits = item.piece()
        row_batch: RowBatch = body.select(start, stop, edits)
        item.drop()
        self._steps += row_batch.rows
        return Rows(
            row_batch.names, row_batch.rows, zip(*[column.detached() for column in row_batch.columns()])
        )

    def _run_one(self) -> bool:
        """The task nearest to the trainer, of the epoch being read."""
        for stage in reversed(self._scheduler.stages):
            task = stage.next_task(0)
            if task is not None and task.run.pass_id[0] > self._scheduler.epoch:
                task.run.put_back(task)
            elif task is not None:
                task.run.finish(task, self._do(stage, task), 0)
                return True
        return False

    def _do(self, stage: Stage, task: Task) -> TaskResult:
        node = stage.node
        if node.stage not in self._started:
            self._started.add(node.stage)
            try:
                self._host.ops[node.stage].start(0, 1)
            except Exception as error:
                return TaskResult([], 0, failure=describe(node.name, error))
        context = TaskContext(self._host, node, task.spec(), np.empty)
        perform(context, lambda row_batch: row_batch)
        self._rows[node.stage] += sum(row_batch.rows for row_batch in context.row_batches)
        self._retries[node.stage] += context.caller.totals().retries if context.caller else 0
        return context.result(
            [(row_batch.rows, row_batch.nbytes, (), row_batch) for row_batch in context.row_batches]
        )

    def supply(self, run: RunId, items: list[Any]) -> None:
        self._scheduler.supply(run, items)

    def end_epoch(self, epoch: int) -> None:
        return

    def resize(self, name: str, workers: int | None, depth: int | None, concurrency: int | None) -> None:
        old_workers, old_depth = self._sizes[name]
        self._sizes[name] = workers or old_workers, depth or old_depth

    def stats(self) -> Stats:
        sizes = zip(self._sizes.items(), self._rows, self._retries)
        return Stats(
            tuple(OpStats(name, *size, rows=rows, retries=retries) for (name, size), rows, retries in sizes),
            steps=self._steps,
        )

    def explain(self) -> str:
        return "Debug mode runs every op in this process, a row at a time, and measures nothing."

    def recover(self, lost: Lost) -> None:
        return

    def interrupt(self) -> None:
        return

    def close(self) -> None:
        vars(self).pop("_scheduler", None)


def _fresh(op: Op) -> Op:
    """A copy, as a new worker would get: the user's own object keeps the state that it was given in."""
    try:
        return packing.copy_of(op)
    except Exception:
        return copy.copy(op)
