"""What the kinds share whose work comes in numbered units, each of which gives some rows.

If every unit gives one row, row n is unit n and there is nothing to record. Otherwise each task's entry
says how many rows its units gave, and the record says in which unit each wanted row lies.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, TypedDict

from mdpipe._plan.errors import Failure
from mdpipe._schedule.op_run import Slice, split_off
from mdpipe._schedule.resume import JournalEntry, ResumeRequest
from mdpipe._schedule.stage import Opening, PooledRun

_MANY_ENTRIES = 16


class Location(NamedTuple):
    row: int  # in the op's output
    unit: int
    offset: int  # among the rows of that unit


class UnitsRecord(TypedDict, total=False):
    want: list[Location]  # the rows to give again
    at: Location | None  # where to go on
    length: int  # of the input, once a short last group has shown it
    whole: bool  # the input of the unit that `at` lies inside is asked for as rows wanted again
    memos: list[Any]  # see `splits.ReaderState`


@dataclass(frozen=True)
class UnitsEntry(JournalEntry):
    """Consecutive rows, and the consecutive units that gave them."""

    first: Location
    counts: list[int] | None  # for each unit; None: one row each
    after: Location  # of whatever comes next


def locate(
    request: ResumeRequest, record: UnitsRecord, entries: Sequence[UnitsEntry], ahead: bool = True
) -> tuple[UnitsRecord, int]:
    """A record with the location of each requested row, and the number of entries that it has used up.

    With `ahead`, the place also passes the prefetched units that gave no row, which are then not read again.
    """
    known = {each[0]: each for each in record.get("want", ())}
    at = Location(*record.get("at") or (0, 0, 0))
    ends = [entry.after.row for entry in entries]
    sums: dict[int, list[int]] = {}

    def find(row: int) -> Location:
        index = bisect_right(ends, row)
        if index == len(entries):
            return entries[-1].after if entries else at
        first, counts = entries[index].first, entries[index].counts
        if counts is None:
            return Location(row, first.unit + row - first.row, 0)
        if index not in sums:
            sums[index] = [first.row, *(first.row + total for total in accumulate(counts))]
        unit = bisect_right(sums[index], row) - 1
        return Location(row, first.unit + unit, row - sums[index][unit] + (0 if unit else first.offset))

    again, start = request.again, request.start
    if start is not None:
        # When many entries ahead hold few rows, those rows are listed one by one and the place moves past
        # them. Otherwise a filter that stops keeping rows would pin every entry of the ops before it.
        moved = max(start, at.row)
        if ahead and ends and max(_MANY_ENTRIES, ends[-1] - moved) < len(ends) - bisect_right(ends, moved):
            moved = ends[-1]
        again, start = [*again, *range(start, moved)], moved
    wanted = [known.get(row) or find(row) for row in again]
    if start is None:
        return {"want": wanted, "at": None}, len(entries)
    place = find(start)
    if not ahead and start == at.row:
        place = at
    elif not ahead and place.unit > (unit := find(start - 1).unit):
        place = Location(start, unit + 1, 0)
    return {"want": wanted, "at": place}, bisect_right(ends, start)


def units_of(record: UnitsRecord) -> ResumeRequest:
    """The units that hold a record's rows."""
    start = None if (at := record["at"]) is None else at.unit
    return ResumeRequest(sorted({unit for _, unit, _ in record["want"] if unit != start}), start)


class UnitsRun(PooledRun):
    """It does the units that are wanted again, and then those from `first` on."""

    def __init__(self, opening: Opening[UnitsRecord], count: int | None) -> None:
        super().__init__(opening)
        request, record = opening.request, opening.record
        self.seen = (request.start or 0) + len(request.again)
        self.wanted: dict[int, set[int]] = defaultdict(set)  # by unit: the offsets to give again
        self.last = count
        self.given = 0  # units cut into tasks so far
        self.next_row = self.first_offset = 0
        if not self.node.traits.one_to_one:
            for _, unit, offset in record["want"]:
                self.wanted[unit].add(offset)
            self.next_row, _, self.first_offset = record["at"] or (0, 0, 0)
            request = units_of(record)
        elif request.stop is not None:
            self.last = request.stop if count is None else min(count, request.stop)
        self.again, self.first = list(request.again), request.start

    def peek(self, given: int, most: int | None = None) -> Sequence[int]:
        """The units that follow the first `given`: a chunk of them, or `most`."""
        if given < len(self.again):
            return self.again[given : given + (most or self.stage.chunk_units)]
        if self.first is None:
            return ()
        start = self.first + given - len(self.again)
        stop = start + (most or self.stage.units_from(start))
        return range(start, stop if self.last is None else min(stop, self.last))

    def trim(self, slices: list[Slice], made: Iterable[tuple[int, int, int]]) -> list[Slice]:
        """Drop the rows that were delivered before a rewind, and that no buffer wants again.

        `made` has, for each unit in the slices, its number, the offset of its first row there, and its rows.
        """
        left, kept = deque(slices), []
        for unit, low, rows in made:
            new_from = low if self.first is not None and unit > self.first else low + rows
            if unit == self.first:
                new_from = min(max(low, self.first_offset), low + rows)
            wanted = self.wanted.get(unit, set())
            for offset in range(low, new_from):
                if offset in wanted:
                    wanted.remove(offset)
                    kept += split_off(left, 1)
                else:
                    split_off(left, 1)[0].drop()
            kept += split_off(left, low + rows - new_from)
        return kept

    def check_repeated(self, unit: int, rows: int) -> None:
        if self.wanted.get(unit) or (unit == self.first and rows < self.first_offset):
            cause = "it gave fewer rows than before, so the stream cannot be continued as it was"
            self.stop(Failure(self.node.name, cause, epoch=self.pass_id[0]))
