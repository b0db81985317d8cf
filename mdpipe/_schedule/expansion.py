"""`flat_map`: a unit is one input row, and its output rows may be spread over several tasks.

A task that reaches its limit in the middle of a unit says so, and the next one goes on from there, in the
same worker if it can. Any other worker runs the unit from its start and drops the rows already published.
Records and resuming are those of `Groups`, whose locations have an offset within the unit.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from mdpipe._schedule.groups import Groups, GroupsRun
from mdpipe._schedule.op_run import OpRun, Slice
from mdpipe._schedule.stage import Opening, Task
from mdpipe._schedule.task import TaskResult
from mdpipe._schedule.units import Location, UnitsEntry, UnitsRecord


class Partway(NamedTuple):
    """As a task's progress, the unit that it left unfinished. As a task's detail, its first unit."""

    rows: int  # that the unit has given, in all tasks so far


@dataclass(frozen=True)
class Expansion(Groups):
    """In a result, an unfinished unit has the last of the `counts`, and is not among the `units`."""

    holds_files = True

    def open(self, opening: Opening[UnitsRecord]) -> OpRun:
        return ExpansionRun(opening, None)


class ExpansionRun(GroupsRun):
    def remainder(self, task: Task, result: TaskResult) -> Task | None:
        if not isinstance(result.progress, Partway):
            return super().remainder(task, result)
        rest = self.divide(task, result.units)
        task.units = [*task.units, rest.units[0]]
        task.death_counts = None  # the row has got further, so earlier deaths are no evidence against it
        rest.detail, rest.owner = result.progress, -1  # `finish` puts in the worker that did the task
        return rest

    def publish(self, task: Task, result: TaskResult) -> tuple[list[Slice], int]:
        skipped = task.detail.rows if isinstance(task.detail, Partway) else 0
        unfinished = isinstance(result.progress, Partway)
        if not result.counts or not (skipped or unfinished):
            return super().publish(task, result)
        offsets = [skipped] + [0] * (len(result.counts) - 1)
        made = list(zip(task.units, offsets, result.counts))
        slices = self.trim(task.slices, made)
        for unit, offset, rows in made[: result.units]:
            self.check_repeated(unit, offset + rows)
        first, _, first_rows = made[0]
        new_from = max(skipped, self.first_offset) if first == self.first else skipped
        if task.order >= len(self.again) and skipped + first_rows >= new_from:
            counts = [skipped + first_rows - new_from, *result.counts[1:]]
            start = Location(self.next_row, first, new_from)
            self.next_row += sum(counts)
            last, offset, rows = made[-1]
            after = (last, offset + rows) if unfinished else (last + 1, 0)
            self.notify(UnitsEntry(self.id, start, counts, Location(self.next_row, *after)))
        return slices, result.units
