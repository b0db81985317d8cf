"""Take, skip, rename and project. They have no pool and no record: the scheduler only counts their rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mdpipe._plan.plan import PlanNode
from mdpipe._schedule.kind import Kind
from mdpipe._schedule.op_run import END, Item, OpRun, Slice
from mdpipe._schedule.resume import Advanced, InputRequest, ResumeRequest
from mdpipe._schedule.stage import Opening
from mdpipe._schedule.task import PassId


class Counted(Kind[None, Any]):
    pooled = False
    direct = True

    def request_below(self, node: PlanNode, request: ResumeRequest) -> ResumeRequest:
        return request

    def advance(
        self, node: PlanNode, pass_id: PassId, request: ResumeRequest, record: None, entries: Sequence[Any]
    ) -> Advanced[None, Any]:
        below = self.request_below(node, request)
        return Advanced(None, [InputRequest(port, pass_id, below) for port in range(len(node.inputs))])


@dataclass(frozen=True)
class Take(Counted):
    cuts_short = True
    count: int

    def fingerprint(self) -> list[Any]:
        return [self.count, None, 1]

    def request_below(self, node: PlanNode, request: ResumeRequest) -> ResumeRequest:
        start = None if request.start is None or request.start >= self.count else request.start
        stop = self.count if request.stop is None else min(self.count, request.stop)
        return ResumeRequest(request.again, start, stop)

    def open(self, opening: Opening[None]) -> OpRun:
        again, start = opening.request.again, opening.request.start
        left = 0 if start is None else max(self.count - start, 0)
        return TrimmedRun(opening, limit=len(again) + left)


@dataclass(frozen=True)
class Skip(Counted):
    count: int

    def fingerprint(self) -> list[Any]:
        return [self.count, None, 1]

    def request_below(self, node: PlanNode, request: ResumeRequest) -> ResumeRequest:
        start, stop = (None if row is None else row + self.count for row in (request.start, request.stop))
        if request.start == 0 and not node.inputs[0].seekable():
            start = 0  # the input has no record yet to find a later row by, so its first rows are dropped
        return ResumeRequest([row + self.count for row in request.again], start, stop)

    def open(self, opening: Opening[None]) -> OpRun:
        return TrimmedRun(opening, skip=self.count if opening.inputs[0].request.start == 0 else 0)


@dataclass(frozen=True)
class Edit(Counted):
    """The change travels with the rows, and whoever reads them applies it."""

    old: tuple[str, ...]
    new: tuple[str, ...] | None  # None: keep just the old columns

    def fingerprint(self) -> list[Any]:
        return [None, (self.old, self.new), 1]

    def open(self, opening: Opening[None]) -> OpRun:
        return TrimmedRun(opening, edit=(self.old, self.new))


class TrimmedRun(OpRun):
    """Drops `skip` rows, then passes `limit`."""

    def __init__(
        self, opening: Opening[None], skip: int = 0, limit: int | None = None, edit: object = None
    ) -> None:
        (self._source,) = opening.open_inputs()
        self._skip = skip
        self._limit = limit
        self._edit = edit

    def pull(self) -> Item | None:
        if self._limit == 0:
            self.close()
            return END
        while isinstance(item := self._source.pull(), Slice):
            if self._skip >= item.rows:
                self._skip -= item.rows
                item.drop()
                continue
            if self._skip:
                item.split(self._skip).drop()
                self._skip = 0
            if self._limit is not None:
                item.rows = min(item.rows, self._limit)
                self._limit -= item.rows
                if not self._limit:
                    self.close()
            if self._edit is not None:
                item.edits += (self._edit,)
            break
        return item

    def close(self) -> None:
        self._source.close()

    def settled(self) -> bool:
        return self._source.settled()
