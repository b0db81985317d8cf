"""The order of work in a running plan. It does none itself: a back end runs the tasks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mdpipe._plan.errors import Failure
from mdpipe._plan.plan import Plan, PlanNode
from mdpipe._schedule import handover
from mdpipe._schedule.kind import kind_of
from mdpipe._schedule.op_run import END, Chunk, Item, OpRun, RunQueue
from mdpipe._schedule.resume import STANDING, Cursor, Notice, ResumeRequest, RunId
from mdpipe._schedule.sampled import SampledRun
from mdpipe._schedule.stage import Opening, Stage
from mdpipe._schedule.task import PassId


class Scheduler:
    def __init__(self, plan: Plan, free: Callable[[Chunk], None]) -> None:
        self.stages = [Stage(node, plan.settings, free) for node in plan.stages]
        self.notices: list[Notice] = []  # the back end takes them to the trainer
        self._plan = plan
        self._cursor = Cursor(0, 0, 0, {})
        self._epochs: RunQueue | None = None

    def rewind(self, cursor: Cursor, stop_epoch: int | None) -> None:
        """Drop all prefetched work and go on from the cursor."""
        self.close()
        self._cursor = cursor
        self.notices = []

        def open_epoch(epoch: int) -> OpRun:
            step = cursor.step if epoch == cursor.epoch else 0
            return self._open(self._plan.root, (epoch,), ResumeRequest((), step))

        self._epochs = RunQueue(cursor.epoch, stop_epoch, open_epoch)
        self._epochs.current()

    def _open(self, node: PlanNode, pass_id: PassId, request: ResumeRequest) -> OpRun:
        kind, cursor = kind_of(node), self._cursor
        handed = handover.handed_to(cursor.records, (node.number, pass_id))
        request = handover.own_request(handed, request)
        record = handover.record_of(cursor.records, (node.number, pass_id))
        at = kind.advance(node, pass_id, request, record, ())
        stage = self.stages[node.stage] if kind.pooled else None
        place = node, pass_id, cursor.seed, self._plan.settings.ordered
        kept = cursor.records.get((node.number, STANDING), {}), handed
        return kind.open(
            Opening(*place, request, at.record, at.inputs, stage, self._open, self._notify, *kept)
        )

    def _notify(self, notice: Notice) -> None:
        self.notices.append(notice)

    def take_notices(self) -> list[Notice]:
        notices, self.notices = self.notices, []
        return notices

    @property
    def epoch(self) -> int:
        """The epoch that `pull` gives rows of."""
        return self._epochs.number if self._epochs else self._cursor.epoch

    def pull(self) -> Item | None:
        """Rows for the trainer, with END after each epoch."""
        run = self._epochs.current() if self._epochs else None
        if run is None or self._epochs is None:
            return None
        item = run.pull()
        if item is END:
            self._epochs.next()
            self._epochs.current()
        elif isinstance(item, Failure):
            self.close()
        return item

    def changed(self) -> bool:
        """Whether a pass began or ended since the last call: that can unblock any stage."""
        changed = False
        for stage in self.stages:
            changed |= stage.changed
            stage.changed = False
        return changed

    def supply(self, run_id: RunId, items: list[Any]) -> None:
        """Answer an IndexRequest."""
        for stage in self.stages:
            for run in stage.runs:
                if isinstance(run, SampledRun) and run.id == run_id:
                    run.supply(items)

    def close(self) -> None:
        if self._epochs is not None:
            self._epochs.close()
