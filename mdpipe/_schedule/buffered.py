"""Ops that keep rows between tasks: shuffle, mix, pack, bucket and batches of varying size.

No buffer is ever saved. With each task the worker reports which input rows made each output row. From
those entries the trainer works out which input rows the op had taken and not yet used when it made the last
delivered row. To resume, the op asks its inputs for just those rows again, and then for the new ones.
`_ops/buffered.py` is the worker's side.

An input row's id is its number in its input, times the number of inputs, plus that input's port.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from mdpipe._plan.plan import PlanNode
from mdpipe._schedule.handover import Handed
from mdpipe._schedule.kind import Kind
from mdpipe._schedule.op_run import END, OpRun, Slice
from mdpipe._schedule.resume import Advanced, InputRequest, JournalEntry, ResumeRequest
from mdpipe._schedule.stage import Opening, PooledRun, Task
from mdpipe._schedule.task import DONE, MORE, PassId, TaskResult


class Recipe(NamedTuple):
    """How to make an earlier output row again."""

    row: int
    ids: list[int]
    mark: int  # that the row before it left


class BufferedRecord(TypedDict, total=False):
    start: int  # the number of the next output row
    mark: int  # that the last output row left; see `Picks`
    next: list[int]  # for each input: the number of the first row that has not been taken
    held: list[int]  # the ids of rows that were taken and are not used up: the buffer
    recipes: list[Recipe]  # for the rows that a buffer downstream holds
    cuts: list[tuple[int, int]]  # for each of those, if the op cuts rows: its number, and the mark it left
    ended: bool  # after a mix: the op has met the end of its input, which other weights must not move
    gave: list[int]  # see `mixing.gave`


class Picks(NamedTuple):
    """A task's progress: which input rows made each of its output rows."""

    ids: list[int]  # of all its rows, one after another
    ends: list[int]  # where each row's ids end
    marks: list[int]  # for each row. Not 0: its last input is used only that far, and stays in the buffer
    taken: Sequence[tuple[int, bool]] = ()  # after a mix, for each row: the inputs taken, and if that is all


@dataclass(frozen=True)
class BufferedEntry(JournalEntry):
    first_row: int
    picks: Picks


class BufferedStart(NamedTuple):
    record: BufferedRecord
    start: int | None  # None: only the recipes are wanted
    inputs: list[ResumeRequest]
    weights: Any  # of a mix, if they were changed
    handed: Handed


class BufferedInput(NamedTuple):
    """A task's detail."""

    start: BufferedStart | None  # on the first task of a pass
    ended: tuple[bool, ...]  # for each input
    first_rounds: Sequence[float] = ()  # for each input of a mix: see `ChainRun.first_round`


@dataclass(frozen=True, kw_only=True)
class Buffered(Kind[BufferedRecord, BufferedEntry]):
    holds_rows = True
    one_to_one: bool = False
    sequential: bool = True
    cuts_rows: bool = False  # it leaves marks

    def advance(
        self,
        node: PlanNode,
        pass_id: PassId,
        request: ResumeRequest,
        record: BufferedRecord,
        entries: Sequence[BufferedEntry],
    ) -> Advanced[BufferedRecord, BufferedEntry]:
        ports = len(node.inputs)
        start, mark = record.get("start", 0), record.get("mark", 0)
        following, held = list(record.get("next", [0] * ports)), set(record.get("held", ()))
        wanted = set(request.again)
        recipes = [
            Recipe(row, ids, before) for row, ids, before in record.get("recipes", ()) if row in wanted
        ]
        cuts, ended = (
            [(row, cut) for row, cut in record.get("cuts", ()) if row in wanted],
            record.get("ended"),
        )
        until = max(wanted, default=-1) + 1 if request.start is None else request.start
        later = []
        for entry in entries:
            ids, ends, marks, taken = entry.picks
            # The entry's rows from `low` up to `high` have been delivered since the record was made.
            low, high = start - entry.first_row, min(until - entry.first_row, len(ends))
            if high < len(ends):
                later.append(entry)
            if high <= low or low < 0:
                continue
            bounds = [0, *ends]
            for at in range(low, high) if wanted else ():
                if entry.first_row + at in wanted:
                    own = ids[bounds[at] : bounds[at + 1]]
                    recipes.append(Recipe(entry.first_row + at, own, marks[at - 1] if at else mark))
                    cuts += [(entry.first_row + at, marks[at])] * self.cuts_rows
            used = ids[bounds[low] : bounds[high]]
            for port in range(ports):
                # Inputs are taken in order, so every row below the highest used one has entered the buffer.
                top = max(used if ports == 1 else (x for x in used if x % ports == port), default=-1)
                held.update(range(following[port] * ports + port, top, ports))
                following[port] = max(following[port], top // ports + 1)
            if taken:
                top, ended = taken[high - 1][0], ended or taken[high - 1][1]
                held.update(range(following[0], top))
                following[0] = max(following[0], top)
            held.difference_update(used)
            start, mark = entry.first_row + high, marks[high - 1]
            if mark:
                held.add(used[-1])
        if request.start is None:
            held.clear()
        again = sorted(held.union(*(recipe.ids for recipe in recipes)))
        inputs = []
        for port in range(ports):
            rows = [x // ports for x in again if x % ports == port]
            asked = ResumeRequest(rows, None if request.start is None or ended else following[port])
            inputs.append(InputRequest(port, pass_id, asked))
        record = BufferedRecord(start=start, mark=mark, next=following, held=sorted(held), recipes=recipes)
        if cuts:
            record["cuts"] = cuts
        if ended is not None:
            record["ended"] = ended
        return Advanced(record, inputs, later)

    def open(self, opening: Opening[BufferedRecord]) -> OpRun:
        return BufferedRun(opening)


class BufferedRun(PooledRun):
    """It has one task at a time. Each result says which input the worker needs next."""

    def __init__(self, opening: Opening[BufferedRecord]) -> None:
        super().__init__(opening)
        start, inputs = opening.request.start, [each.request for each in opening.inputs]
        weights = opening.standing.get("weights")
        self._start: BufferedStart | None = BufferedStart(
            opening.record, start, inputs, weights, opening.handed
        )
        self._needs = MORE
        self._next_row = start or 0

    def cut(self) -> Task | None:
        if self.head is not None:
            return None
        inputs: list[list[Slice]] = [[] for _ in self.inboxes]
        if self._needs != MORE:
            inbox = self.inboxes[self._needs]
            inbox.fill(self.stage.chunk_units)
            if not inbox.rows and inbox.end is not END:
                self.end = inbox.end
                return None
            inputs[self._needs] = inbox.remove(inbox.rows)
        ended = tuple(inbox.end is END and not inbox.rows for inbox in self.inboxes)
        start, self._start = self._start, None
        return Task(self, 0, (), inputs, BufferedInput(start, ended))

    def max_rows(self, task: Task) -> int:
        return self.stage.units_from(self._next_row)

    def remainder(self, task: Task, result: TaskResult) -> Task | None:
        self._needs = result.needs
        if result.needs == DONE:
            self.end = END
        return None

    def publish(self, task: Task, result: TaskResult) -> tuple[list[Slice], int]:
        if isinstance(picks := result.progress, Picks):
            self.notify(BufferedEntry(self.id, self._next_row, picks))
            self._next_row += len(picks.ends)
        return task.slices, 0
