"""Sources that read any row by its index. A unit is a row."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from mdpipe._plan.plan import PlanNode
from mdpipe._schedule.kind import Kind
from mdpipe._schedule.op_run import END, OpRun, Slice, split_off
from mdpipe._schedule.resume import Advanced, ResumeRequest
from mdpipe._schedule.stage import Opening, Task
from mdpipe._schedule.task import PassId, TaskResult
from mdpipe._schedule.units import Location, UnitsEntry, UnitsRecord, UnitsRun, locate


@dataclass(frozen=True)
class Indexed(Kind[UnitsRecord, UnitsEntry]):
    """It needs a record only where bad rows are skipped."""

    direct = True
    rows: int | None

    def advance(
        self,
        node: PlanNode,
        pass_id: PassId,
        request: ResumeRequest,
        record: UnitsRecord,
        entries: Sequence[UnitsEntry],
    ) -> Advanced[UnitsRecord, UnitsEntry]:
        if self.one_to_one:
            return Advanced({}, [])
        record, used = locate(request, record, entries)
        return Advanced(record, [], entries[used:])

    def open(self, opening: Opening[UnitsRecord]) -> OpRun:
        return IndexedRun(opening, self.rows)


class IndexedRun(UnitsRun):
    """Any units can go to any worker, so a task can be cut in two anywhere."""

    def cut(self) -> Task | None:
        units = self.peek(self.given)
        if not units:
            self.end = END
            return None
        return self.task_of(units, [])

    def task_of(self, units: Sequence[int], inputs: list[list[Slice]], detail: object = None) -> Task:
        self.given += len(units)
        return Task(self, self.given - len(units), units, inputs, detail)

    def divide(self, task: Task, count: int) -> Task:
        """Leave a task its first `count` units, and return a new task with the rest."""
        rest = Task(self, task.order + count, task.units[count:], [])
        task.units = task.units[:count]
        for port, slices in enumerate(task.inputs):
            left = deque(slices)
            task.inputs[port] = split_off(left, count * self.node.traits.group)
            rest.inputs.append(list(left))
        return rest

    def remainder(self, task: Task, result: TaskResult) -> Task | None:
        return self.divide(task, result.units) if result.units < len(task.units) else None

    def resize(self, task: Task) -> None:
        count = self.stage.units_from(task.units[0])
        if count < len(task.units):
            self.insert_after(task, self.divide(task, count))

    def publish(self, task: Task, result: TaskResult) -> tuple[list[Slice], int]:
        slices, counts, units = task.slices, result.counts, task.units[: result.units]
        tried = len(units) * self.node.traits.group
        if self.node.traits.one_to_one or not units:
            return slices, tried
        replayed, offset = task.order < len(self.again), 0
        if replayed or (units[0] == self.first and self.first_offset):
            counts, offset = counts or [1] * len(units), self.first_offset
            slices = self.trim(slices, [(unit, 0, rows) for unit, rows in zip(units, counts)])
            for unit, rows in zip(units, counts):
                self.check_repeated(unit, rows)
            counts = [counts[0] - offset, *counts[1:]]
        if not replayed:
            first = Location(self.next_row, units[0], offset)
            self.next_row += len(units) if counts is None else sum(counts)
            self.notify(UnitsEntry(self.id, first, counts, Location(self.next_row, units[-1] + 1, 0)))
        return slices, tried
