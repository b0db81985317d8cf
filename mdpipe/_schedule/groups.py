"""Ops whose unit is a fixed number of rows from each input: map, filter, flat_map, zip and batch."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from mdpipe._plan.plan import PlanNode
from mdpipe._schedule.indexed import IndexedRun
from mdpipe._schedule.kind import Kind
from mdpipe._schedule.op_run import END, OpRun
from mdpipe._schedule.resume import Advanced, InputRequest, JournalEntry, ResumeRequest
from mdpipe._schedule.stage import Opening, Task
from mdpipe._schedule.task import PassId
from mdpipe._schedule.units import UnitsEntry, UnitsRecord, locate, units_of


@dataclass(frozen=True)
class InputEnded(JournalEntry):
    """The last group was short, so a resume must not ask for all of its rows."""

    rows: int


@dataclass(frozen=True)
class Groups(Kind[UnitsRecord, UnitsEntry | InputEnded]):
    """To resume, it finds the units of the requested rows, and asks its inputs for the rows of those."""

    direct = True

    def advance(
        self,
        node: PlanNode,
        pass_id: PassId,
        request: ResumeRequest,
        record: UnitsRecord,
        entries: Sequence[UnitsEntry | InputEnded],
    ) -> Advanced[UnitsRecord, UnitsEntry | InputEnded]:
        length = next((each.rows for each in entries if isinstance(each, InputEnded)), record.get("length"))
        made = [each for each in entries if isinstance(each, UnitsEntry)]
        units, size, used = request, self.group, 0
        if self.one_to_one:
            record = UnitsRecord()
        else:
            record, units, used = self._locate(node, request, record, made)
        again = units.again
        if size > 1:
            again = [row for unit in again for row in range(unit * size, (unit + 1) * size)]
        start, stop = (None if unit is None else unit * size for unit in (units.start, units.stop))
        later: list[UnitsEntry | InputEnded] = list(made[used:])
        reached = max(start or 0, again[-1] + 1 if again else 0)
        if length is not None and node.follows_mix and reached <= length:
            later += [each for each in entries if isinstance(each, InputEnded)]  # other weights may end later
        elif length is not None:
            record["length"] = length
            again = again[: bisect_left(again, length)]
            start = None if start is None or start >= length else start
        below = ResumeRequest(again, start, stop)
        return Advanced(
            record, [InputRequest(port, pass_id, below) for port in range(len(node.inputs))], later
        )

    def _locate(
        self, node: PlanNode, request: ResumeRequest, before: UnitsRecord, made: Sequence[UnitsEntry]
    ) -> tuple[UnitsRecord, ResumeRequest, int]:
        """Also gives the units to ask for.

        A unit that is used in part may be asked for as a whole, so that the ops before it record its rows.
        Then other weights cannot change them, and other ranks can tell which of them are left.
        """
        record, used = locate(request, before, made, ahead=not node.follows_mix)
        units, at = units_of(record), record["at"]
        wanted = node.follows_mix or (self.group > 1 and not node.inputs[0].seekable())
        # The inputs of a state from the first release have no such records, until the place has moved.
        if wanted and at and at.offset and (before.get("whole") or at != tuple(before.get("at") or ())):
            record["whole"] = True
            units = ResumeRequest([*units.again, at.unit], at.unit + 1)
        return record, units, used

    def open(self, opening: Opening[UnitsRecord]) -> OpRun:
        return GroupsRun(opening, None)


class GroupsRun(IndexedRun):
    def cut(self) -> Task | None:
        units = self.peek(self.given)
        if not units:
            self.end = END
            return None
        units = units[: self._gather(units)]
        if not units:
            return None
        rows = len(units) * self.node.traits.group
        return self.task_of(units, [inbox.remove(rows) for inbox in self.inboxes])

    def _gather(self, units: Sequence[int]) -> int:
        """How many of these units have their input, and are worth a task."""
        group, count = self.node.traits.group, len(units)
        for inbox in self.inboxes:
            inbox.fill(count * group)
            if inbox.rows >= count * group:
                continue
            count = inbox.rows // group
            if inbox.end is None:
                aligned = count - (units[0] + count) % self.node.align
                if self.stage.concurrency > 1 and aligned < len(units) // 2:
                    aligned = 0  # a short task would keep few rows in flight
                if aligned > 0 or inbox.nbytes() < self.stage.max_bytes // 2:
                    count = max(aligned, 0)
            elif not count:
                self.end = inbox.end
                if inbox.end is END and inbox.rows:
                    self.notify(InputEnded(self.id, units[0] * group + inbox.rows))
                    return 1
            if not count:
                break
        return count
