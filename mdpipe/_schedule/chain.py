"""Repeat and concat: parts that follow one another. The record says at which row each part in use begins."""

from __future__ import annotations

import math
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from mdpipe._plan.plan import PlanNode
from mdpipe._schedule.kind import Kind
from mdpipe._schedule.op_run import END, Item, OpRun, RunQueue, Slice
from mdpipe._schedule.resume import Advanced, InputRequest, JournalEntry, ResumeRequest
from mdpipe._schedule.stage import Opening
from mdpipe._schedule.task import PassId


class ChainRecord(TypedDict, total=False):
    parts: list[tuple[int, int]]  # the number and the first row of each; the last is being read


@dataclass(frozen=True)
class PartBegan(JournalEntry):
    part: int
    first_row: int


@dataclass(frozen=True)
class Chained(Kind[ChainRecord, PartBegan]):
    pooled = False
    count: int | None  # of parts; None: no end

    @abstractmethod
    def part(self, pass_id: PassId, number: int) -> tuple[int, PassId]:
        """The input and the pass that make one part."""

    def fingerprint(self) -> list[Any]:
        return [self.count, None, 1]

    def advance(
        self,
        node: PlanNode,
        pass_id: PassId,
        request: ResumeRequest,
        record: ChainRecord,
        entries: Sequence[PartBegan],
    ) -> Advanced[ChainRecord, PartBegan]:
        known = record.get("parts", [(0, 0)])
        parts = [*known, *((entry.part, entry.first_row) for entry in entries)]
        firsts = [first for _, first in parts]
        again: dict[int, list[int]] = defaultdict(list)
        for row in request.again:
            at = bisect_right(firsts, row) - 1
            again[at].append(row - firsts[at])
        last = max(again, default=0) if request.start is None else bisect_right(firsts, request.start) - 1
        if node.follows_mix and request.start is not None:
            # Stay in the part of the last row used: that it ends there is known only from prefetching.
            last = max(len(known), bisect_left(firsts, request.start)) - 1
        used = sorted({*again, last})
        inputs = []
        for at in used:
            number, first = parts[at]
            start = request.start - first if request.start is not None and at == last else None
            if number != self.count:
                inputs.append(InputRequest(*self.part(pass_id, number), ResumeRequest(again[at], start)))
        later = [PartBegan((node.number, pass_id), *part) for part in parts[last + 1 :]]
        return Advanced({"parts": [parts[at] for at in used]}, inputs, later)

    def open(self, opening: Opening[ChainRecord]) -> OpRun:
        return ChainRun(opening, self)


class Repeat(Chained):
    repeats = True

    def part(self, pass_id: PassId, number: int) -> tuple[int, PassId]:
        return 0, (*pass_id, number)


class Concat(Chained):
    def part(self, pass_id: PassId, number: int) -> tuple[int, PassId]:
        return number, pass_id

    def rows_in(self, inputs: int) -> float | None:
        return None


class ChainRun(OpRun):
    """First come the earlier parts that hold rows wanted again, then the part being read and those after."""

    def __init__(self, opening: Opening[ChainRecord], kind: Chained) -> None:
        request, (number, self._part_start) = opening.request, opening.record["parts"][-1]
        self._id, self._notify = opening.id, opening.notify
        self._replays = deque(
            opening.open_input(*each) for each in opening.inputs if each.request.start is None
        )
        going_on = {(port, below): asked for port, below, asked in opening.inputs if asked.start is not None}

        def open_part(number: int) -> OpRun:
            part = kind.part(opening.pass_id, number)
            return opening.open_input(*part, going_on.get(part, ResumeRequest()))

        self._parts = RunQueue(number, number if request.start is None else kind.count, open_part)
        self._endless = kind.count is None
        self._last_handed = opening.handed.get("last_part", -1)
        self.first_round = 0 if number else math.inf  # no row from this one on is of the first part
        self._next_row = (request.start or 0) - len(request.again)  # so it is right once those have passed
        self._parts.current()

    def pull(self) -> Item | None:
        while run := self._replays[0] if self._replays else self._parts.current():
            item = run.pull()
            if isinstance(item, Slice):
                self._next_row += item.rows
            if item is not END:
                return item
            if self._replays:
                self._replays.popleft().close()
            elif (
                self._endless
                and self._next_row == self._part_start
                and self._parts.number > self._last_handed
            ):
                break  # repeating nothing for ever would hang
            else:
                self.first_round = min(self.first_round, self._next_row)
                self._parts.next()
                self._part_start = self._next_row
                self._notify(PartBegan(self._id, self._parts.number, self._next_row))
        return END

    def close(self) -> None:
        while self._replays:
            self._replays.popleft().close()
        self._parts.close()

    def settled(self) -> bool:
        return self._parts.settled()
