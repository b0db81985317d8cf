"""The tasks of an op with a pool: given out in order, finished in any, and published in order."""

from __future__ import annotations

import heapq
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

from mdpipe._plan.errors import Failure
from mdpipe._plan.plan import PlanNode
from mdpipe._plan.settings import Settings
from mdpipe._schedule.handover import Handed
from mdpipe._schedule.op_run import END, Chunk, End, Inbox, Item, OpRun, Slice
from mdpipe._schedule.resume import InputRequest, Notice, Record, ResumeRequest, RunId
from mdpipe._schedule.task import PassId, TaskResult, TaskSpec, span_of

FIRST_CONCURRENCY = 16
MAX_WINDOW_RESULTS = 2048
_MAX_BAD_ROW_TEXT = 1000  # the trainer keeps thousands of these
MIN_ROWS_FOR_SHARE = 100  # the share of bad rows is judged on at least this many


class Task:
    """Units of one run. Its input stays intact until its result is in, so it can be redone."""

    __slots__ = (
        "death_counts", "detail", "inputs", "nbytes", "next", "order",
        "owner", "poison", "result", "row_by_row", "run", "slices", "units",
    )  # fmt: skip

    def __init__(
        self,
        run: PooledRun,
        order: int,
        units: Sequence[int],
        inputs: list[list[Slice]],
        detail: object = None,
    ) -> None:
        self.run = run
        self.order = order
        self.units = units
        self.inputs = inputs
        self.detail = detail
        self.next: Task | None = None
        self.result: TaskResult | None = None
        self.slices: list[Slice] = []
        self.nbytes = 0  # of its result; -1 once that is published
        self.owner: int | None = None  # the worker that has its file open
        self.row_by_row = False
        self.poison: dict[int, str] | None = None
        self.death_counts: dict[int, int] | None = None  # by the key of a row

    def __lt__(self, other: Task) -> bool:
        return self.order < other.order

    def spec(self, slot: Any = None) -> TaskSpec:
        run, stage = self.run, self.run.stage
        inputs = [[each.piece() for each in port] for port in self.inputs]
        return TaskSpec(
            run.seed, run.pass_id, span_of(self.units), inputs, run.max_rows(self), stage.max_bytes,
            stage.max_s, slot, self.detail, self.row_by_row, stage.poison or self.poison, stage.concurrency,
        )  # fmt: skip

    def drop_inputs(self) -> None:
        for port in self.inputs:
            for each in port:
                each.drop()
        self.inputs = []


class Stage:
    """One op's runs, which share its pool and its ring. A back end sets the sizes."""

    def __init__(self, node: PlanNode, settings: Settings, free: Callable[[Chunk], None]) -> None:
        self.node = node
        self.settings = settings
        self.free = free
        self.runs: list[PooledRun] = []
        self.depth = node.pool.depth or 1
        given = node.calls.concurrency
        self.concurrency = FIRST_CONCURRENCY if given == "auto" else given or 1  # rows in flight in a worker
        self.chunk_units = settings.chunk_units or max(1, self.concurrency // node.calls.per_unit)
        self.max_bytes = 64 << 20
        self.max_s = 1.0
        self.max_window_bytes = 64 << 20
        self.ready = 0  # results that can be delivered in order: the ring's occupancy
        self.window = 0  # results that finished behind a straggler
        self.window_bytes = 0
        self.rows_taken = 0
        self.poison: dict[int, str] | None = None  # as in TaskSpec, where it must outlast a rewind
        self.changed = False  # a pass began or ended, which other stages may be waiting for

    def next_task(self, worker: int) -> Task | None:
        later = sum([run.ready for run in self.runs]) if len(self.runs) > 1 else None
        for run in self.runs:
            # Results of a later pass must not block the pass that is being read.
            later = 0 if later is None else later - run.ready
            if self.ready - later >= self.depth:
                return None
            task = run.next_task(worker)
            if task is not None or run.has_work():
                return task
        return None

    def is_urgent(self, task: Task) -> bool:
        """Whether the op's consumer can get nothing until this task is done."""
        return task is task.run.head and task.run is self.runs[0] and not task.run.ready

    def disown(self, worker: int) -> None:
        for run in self.runs:
            for task in run.pending:
                if task.owner == worker:
                    task.owner = None

    def units_from(self, position: int) -> int:
        """The size of a chunk that starts there and does not straddle a batch."""
        size, align = self.chunk_units, self.node.align
        return (
            size - size % align - position % align if size >= align else min(size, align - position % align)
        )


@dataclass(frozen=True)
class Opening(Generic[Record]):
    """All that a run is made from."""

    node: PlanNode
    pass_id: PassId
    seed: int
    ordered: bool
    request: ResumeRequest
    record: Record
    inputs: list[InputRequest]
    stage: Stage | None  # None for an op with no pool
    open: Callable[[PlanNode, PassId, ResumeRequest], OpRun]
    notify: Callable[[Notice], None]
    standing: dict[str, Any]  # the op's standing record
    handed: Handed

    @property
    def id(self) -> RunId:
        return self.node.number, self.pass_id

    def open_input(self, port: int, pass_id: PassId, request: ResumeRequest) -> OpRun:
        return self.open(self.node.inputs[port], pass_id, request)

    def open_inputs(self) -> list[OpRun]:
        return [self.open_input(*each) for each in self.inputs]


class PooledRun(OpRun):
    """Its tasks form a list from `head`, in the order of their rows. A result waits until it is the head."""

    def __init__(self, opening: Opening[Any]) -> None:
        assert opening.stage is not None
        self.stage = stage = opening.stage
        self.id = opening.id
        self.node = opening.node
        self.seed = opening.seed
        self.pass_id = opening.pass_id
        self.inboxes = [Inbox(run) for run in opening.open_inputs()]
        self.notify = opening.notify
        self.head: Task | None = None
        self.pending: list[Task] = []  # a heap of tasks to give out again
        self.ready = 0
        self.abandoned = False  # nobody wants the tasks that are still running
        self.end: End | Failure | None = None  # set once no new task will be cut
        self._tail: Task | None = None
        self._output: deque[Slice] = deque()
        self.seen = 0  # rows tried in this pass
        self._bad = 0
        self._last_bad: Failure | None = None
        stage.changed = True
        stage.runs.append(self)
        stage.runs.sort(key=lambda run: run.pass_id)

    @abstractmethod
    def cut(self) -> Task | None:
        """The next new task, if its input is there. Sets `end` when there will be none."""

    @abstractmethod
    def remainder(self, task: Task, result: TaskResult) -> Task | None:
        """What a task left undone."""

    @abstractmethod
    def publish(self, task: Task, result: TaskResult) -> tuple[list[Slice], int]:
        """In order: write its journal entry, and return the rows to pass on and the count of rows tried."""

    def resize(self, task: Task) -> None:
        """Fit a task that is given out again to the present chunk size."""

    def max_rows(self, task: Task) -> int:
        return self.stage.chunk_units

    def has_work(self) -> bool:
        return self.end is None or bool(self.pending)

    def next_task(self, worker: int) -> Task | None:
        stage = self.stage
        full = stage.window_bytes > stage.max_window_bytes or stage.window > MAX_WINDOW_RESULTS
        if self.pending:
            return self._next_pending(worker, full)
        if self.end is not None or (full and self.head is not None):
            return None
        return self._cut_next()

    def _cut_next(self) -> Task | None:
        task = self.cut()
        self.stage.changed |= self.end is not None
        if task is not None:
            if self.head is None or self._tail is None:
                self.head = task
            else:
                self._tail.next = task
            self._tail = task
        return task

    def _next_pending(self, worker: int, full: bool) -> Task | None:
        first = self.pending[0]
        if first is self.head and first.owner is None:
            self.stage.disown(worker)
            task: Task | None = first
        else:
            task = next((each for each in self.pending if each.owner == worker), None)
            task = task or min((each for each in self.pending if each.owner is None), default=None)
        if full and task is not self.head:
            return None
        if task is None:
            return self._cut_next() if self.end is None else None
        self.pending.remove(task)
        heapq.heapify(self.pending)
        self.resize(task)
        return task

    def insert_after(self, task: Task, rest: Task) -> None:
        rest.next, task.next = task.next, rest
        rest.row_by_row, rest.poison, rest.death_counts = task.row_by_row, task.poison, task.death_counts
        if task is self._tail:
            self._tail = rest
        heapq.heappush(self.pending, rest)

    def put_back(self, task: Task) -> None:
        if self.abandoned:
            task.drop_inputs()
        else:
            heapq.heappush(self.pending, task)

    def finish(self, task: Task, result: TaskResult, worker: int) -> None:
        free = self.stage.free
        task.slices = [
            Slice(Chunk(rows, nbytes, slots, body, free), 0, rows)
            for rows, nbytes, slots, body in result.chunks
        ]
        rest = None if self.abandoned or result.failure else self.remainder(task, result)
        task.drop_inputs()
        if self.abandoned:
            for each in task.slices:
                each.drop()
            return
        if rest is not None:
            rest.owner = None if rest.owner is None else worker
            self.insert_after(task, rest)
        task.result = result
        task.nbytes = sum([each.chunk.nbytes for each in task.slices])
        self.stage.window += 1
        self.stage.window_bytes += task.nbytes
        if not self.stage.settings.ordered and result.failure is None:
            self._release(task, result)
        while (head := self.head) is not None and head.result is not None:
            self.head = head.next
            if head.nbytes >= 0:
                self._release(head, head.result)

    def _release(self, task: Task, result: TaskResult) -> None:
        self.stage.window -= 1
        self.stage.window_bytes -= task.nbytes
        task.nbytes = -1
        slices, tried = self.publish(task, result)
        task.slices = []
        self.seen += tried
        if slices:
            slices[-1].ends = self, sum([each.rows for each in slices])
            self._output.extend(slices)
            self.ready += 1
            self.stage.ready += 1
        for bad in result.bad:
            self.notify(Failure(bad.op, bad.cause[:_MAX_BAD_ROW_TEXT], bad.row, bad.path, bad.epoch))
            self._bad, self._last_bad = self._bad + 1, bad
            if self._bad > self.stage.settings.max_bad_share * max(self.seen, MIN_ROWS_FOR_SHARE):
                self.stop(self._too_many_bad())
                return
        if result.failure is not None:
            self.stop(result.failure)

    def _too_many_bad(self) -> Failure:
        share, last = self.stage.settings.max_bad_share, self._last_bad
        assert last is not None
        cause = (
            f"{self._bad} of {self.seen} rows were bad, more than the share of {share:g} that "
            f"config.set_max_bad_row_share allows. The last: {last.cause}"
        )
        return replace(last, cause=cause)

    def stop(self, end: End | Failure) -> None:
        """End the run after what has been published, and give up the rest."""
        self.end = end
        self.abandoned = True
        for task in self.pending:
            task.drop_inputs()
        self.pending = []
        while (head := self.head) is not None:
            self.head = head.next
            if head.result is not None and head.nbytes >= 0:
                self.stage.window -= 1
                self.stage.window_bytes -= head.nbytes
                for each in head.slices:
                    each.drop()
        for inbox in self.inboxes:
            inbox.close()

    def taken(self, rows: int) -> None:
        self.ready -= 1
        self.stage.ready -= 1
        self.stage.rows_taken += rows

    def pull(self) -> Item | None:
        if self._output:
            return self._output.popleft()
        if self.head is not None:
            return None
        if self.end is END and 0 < self.seen == self._bad and self.stage.settings.max_bad_share < 1:
            return self._too_many_bad()
        return self.end

    def close(self) -> None:
        self.stop(END)
        while self._output:
            self._output.popleft().drop()
        if self in self.stage.runs:
            self.stage.runs.remove(self)
            self.stage.changed = True

    def settled(self) -> bool:
        for inbox in self.inboxes:  # noqa: SIM110, since this runs at every message
            if not inbox.run.settled():
                return False
        return True
