"""Indexed sources whose indices come from the user's sampler, which runs in the trainer."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from mdpipe._plan.plan import PlanNode
from mdpipe._schedule.indexed import Indexed, IndexedRun
from mdpipe._schedule.op_run import END, OpRun
from mdpipe._schedule.resume import Advanced, IndexRequest, ResumeRequest
from mdpipe._schedule.stage import Opening, Task
from mdpipe._schedule.task import PassId
from mdpipe._schedule.units import UnitsEntry, UnitsRecord, units_of


class SampledIndices(NamedTuple):
    """A task's detail: what the sampler gave for each of its units."""

    items: list[Any]


@dataclass(frozen=True)
class Sampled(Indexed):
    """It resumes as any indexed source does, since the trainer gives the same indices again."""

    rows: None = None
    ask_for: int = 2048  # indices at a time

    def advance(
        self,
        node: PlanNode,
        pass_id: PassId,
        request: ResumeRequest,
        record: UnitsRecord,
        entries: Sequence[UnitsEntry],
    ) -> Advanced[UnitsRecord, UnitsEntry]:
        done = super().advance(node, pass_id, request, record, entries)
        return replace(done, indices=request if self.one_to_one else units_of(done.record))

    def open(self, opening: Opening[UnitsRecord]) -> OpRun:
        return SampledRun(opening, self.ask_for)


class SampledRun(IndexedRun):
    def __init__(self, opening: Opening[UnitsRecord], ask_for: int) -> None:
        super().__init__(opening, None)
        self._ask_for = ask_for
        self._items: deque[Any] = deque()
        self._asked: Sequence[int] | None = None
        self._exhausted = False

    def supply(self, items: list[Any]) -> None:
        self._exhausted = len(items) < len(self._asked or ())
        self._asked = None
        self._items.extend(items)

    def cut(self) -> Task | None:
        if self._asked is None and not self._exhausted and len(self._items) <= self._ask_for:
            self._asked = self.peek(self.given + len(self._items), self._ask_for)
            self._exhausted = not self._asked
            if self._asked:
                self.notify(IndexRequest(self.id, self._asked))
        units = self.peek(self.given)[: len(self._items)]
        if not units:
            self.end = END if self._exhausted else None
            return None
        return self.task_of(units, [], SampledIndices([self._items.popleft() for _ in units]))

    def divide(self, task: Task, count: int) -> Task:
        rest, items = super().divide(task, count), cast(SampledIndices, task.detail).items
        task.detail, rest.detail = SampledIndices(items[:count]), SampledIndices(items[count:])
        return rest
