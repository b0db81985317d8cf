"""Sources that can only read onward: the splits of files, and generators. A unit is a split."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from mdpipe._plan.plan import PlanNode
from mdpipe._schedule.indexed import Indexed, IndexedRun
from mdpipe._schedule.kind import Kind
from mdpipe._schedule.op_run import END, OpRun, Slice
from mdpipe._schedule.resume import Advanced, ResumeRequest
from mdpipe._schedule.stage import Opening, Task
from mdpipe._schedule.task import FINAL, MORE, PassId, TaskResult
from mdpipe._schedule.units import Location, UnitsEntry, UnitsRecord, UnitsRun, locate


class ReaderState(NamedTuple):
    """A task's progress: how a generator can get back to where it stopped. Records keep these as "memos"."""

    rows: int  # given so far
    digest: int | None  # of the last of them, to check a replay against
    own: str | None = None  # the JSON of its `state_dict`, if it has one
    made: int = 0  # rows for all shards
    # The states, as the pass began, of the random generators that the source holds. A state of the first
    # release has none: those generators were seeded for each row, and still are for the rest of that pass.
    generators: str | None = None


class SplitRange(NamedTuple):
    """A task's detail: which rows of its split to read."""

    skip: int
    stop: int | None
    reader_state: ReaderState | None  # from at or before `skip`


@dataclass(frozen=True)
class SplitEntry(UnitsEntry):
    reader_state: ReaderState | None


@dataclass(frozen=True)
class Splits(Kind[UnitsRecord, SplitEntry]):
    """To resume, it reads each split that holds a requested row, from the first such row."""

    holds_files = True
    count: int
    one_to_one: bool = field(default=False, kw_only=True)

    def advance(
        self,
        node: PlanNode,
        pass_id: PassId,
        request: ResumeRequest,
        record: UnitsRecord,
        entries: Sequence[SplitEntry],
    ) -> Advanced[UnitsRecord, SplitEntry]:
        states = [ReaderState(*each) for each in record.get("memos", ())]
        record, used = locate(request, record, entries)
        states += [entry.reader_state for entry in entries[:used] if entry.reader_state]
        if states:  # keep only those that are the nearest to a requested row
            rows = [state.rows for state in states]
            places = filter(None, (*record["want"], record["at"]))
            needed = {bisect_right(rows, offset) - 1 for _, _, offset in places}
            record["memos"] = [states[index] for index in sorted(needed - {-1})]
        return Advanced(record, [], entries[used:])

    def open(self, opening: Opening[UnitsRecord]) -> OpRun:
        return SplitRun(opening, self.count)


class SplitRun(UnitsRun):
    """A task reads on where the one before it stopped, in the same worker if it can."""

    def __init__(self, opening: Opening[UnitsRecord], count: int) -> None:
        super().__init__(opening, count)
        self._states: list[ReaderState] = opening.record.get("memos", [])
        self._single = count == 1  # then a row's offset is its number, unless bad rows are skipped
        self._stop = opening.request.stop if self._single and not self.node.traits.fallible else None

    def cut(self) -> Task | None:
        units = self.peek(self.given, 1)
        if not units:
            self.end = END
            return None
        offsets = self.wanted.get(units[0], ())
        stop = self._stop
        if self.given < len(self.again):
            skip, stop = min(offsets), max(offsets) + 1
        else:
            skip = min(offsets, default=self.first_offset) if units[0] == self.first else 0
        state = next((state for state in reversed(self._states) if state.rows <= skip), None)
        self.given += 1
        if not self.peek(self.given, 1):
            self.end = END
        return Task(self, self.given, units, [], SplitRange(skip, stop, state))

    def max_rows(self, task: Task) -> int:
        return self.stage.units_from(cast(SplitRange, task.detail).skip if self._single else 0)

    def remainder(self, task: Task, result: TaskResult) -> Task | None:
        if result.needs == FINAL:
            self.end = END
        if result.needs != MORE:
            return None
        skip, stop, _ = cast(SplitRange, task.detail)
        state = cast("ReaderState | None", result.progress)
        rest = Task(self, task.order, task.units, [], SplitRange(skip + result.units, stop, state))
        rest.owner = -1  # `finish` puts in the worker that did the task
        return rest

    def publish(self, task: Task, result: TaskResult) -> tuple[list[Slice], int]:
        """Here `result.units` counts rows read, and a skipped bad row is the last of them."""
        unit, low, slices = task.units[0], cast(SplitRange, task.detail).skip, task.slices
        rows = sum([each.rows for each in slices])
        replayed = task.order <= len(self.again)
        new_from = max(low, self.first_offset) if unit == self.first else low
        if replayed or new_from > low:
            slices = self.trim(slices, [(unit, low, rows)])
        if result.needs != MORE and result.failure is None:
            self.check_repeated(unit, low + result.units)
        if not replayed and low + result.units >= new_from:
            first, rows = Location(self.next_row, unit, new_from), max(low + rows - new_from, 0)
            self.next_row += rows
            after = (unit, low + result.units) if result.needs == MORE or result.failure else (unit + 1, 0)
            state = cast("ReaderState | None", result.progress)
            self.notify(SplitEntry(self.id, first, [rows], Location(self.next_row, *after), state))
        return slices, result.units


@dataclass(frozen=True)
class Windows(Indexed):
    """Shuffled splits. Here a unit is a row, and any can be asked for, but their number may be unknown."""

    def open(self, opening: Opening[UnitsRecord]) -> OpRun:
        return WindowsRun(opening, self.rows)


class WindowsRun(IndexedRun):
    def remainder(self, task: Task, result: TaskResult) -> Task | None:
        if result.needs != FINAL:
            return super().remainder(task, result)
        self.end = END
        return None
