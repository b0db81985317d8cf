"""How each kind of op cuts a pass into tasks, and what it notes for the trainer's journal."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mdpipe._plan.cursor import Demand, FanNote, Saved, SequenceNote
from mdpipe._plan.errors import Failure
from mdpipe._plan.stages import Pooled, Task
from mdpipe._plan.streams import END, Slice, split_off
from mdpipe._plan.work import DONE, FINAL, MORE, BlockDetail, Outcome, SequenceDetail


class Ask(NamedTuple):
    """A note that asks the trainer for a sampler's indices at these places."""

    units: Sequence[int]


class _Fan(Pooled):
    """Units that each give some rows: first the units that are wanted again, then those from `first`."""

    def begin(self, demand: Demand, saved: Saved) -> None:
        self.subs: dict[int, set[int]] = defaultdict(set)
        self.out = demand.start or 0
        self.seen = self.out + len(demand.want)
        self.first_sub = 0
        self.last = self.node.count
        if self.node.exact:
            self.again, self.first = list(demand.want), demand.start
            if demand.stop is not None:
                self.last = demand.stop if self.last is None else min(self.last, demand.stop)
        else:
            for _, unit, sub in saved["want"]:
                self.subs[unit].add(sub)
            self.out, self.first, self.first_sub = saved["at"] or (0, None, 0)
            self.again = sorted(self.subs.keys() - {self.first})
        self.given = 0

    def peek(self, given: int, most: int | None = None) -> Sequence[int]:
        """The units that follow the first `given`: a chunk of them, or `most`."""
        if given < len(self.again):
            return self.again[given : given + (most or self.stage.chunk_units)]
        if self.first is None:
            return ()
        start = self.first + given - len(self.again)
        stop = start + (most or self.stage.units_from(start))
        return range(start, stop if self.last is None else min(stop, self.last))

    def trim(self, slices: list[Slice], runs: Iterable[tuple[int, int, int]]) -> list[Slice]:
        """Drop rows that were delivered before a rewind. A run is a unit, its first sub and its rows."""
        left, kept = deque(slices), []
        for unit, low, rows in runs:
            fresh = low if self.first is not None and unit > self.first else low + rows
            if unit == self.first:
                fresh = min(max(low, self.first_sub), low + rows)
            wanted = self.subs.get(unit, set())
            for sub in range(low, fresh):
                if sub in wanted:
                    wanted.remove(sub)
                    kept += split_off(left, 1)
                else:
                    split_off(left, 1)[0].drop()
            kept += split_off(left, low + rows - fresh)
        return kept

    def check_repeated(self, unit: int, rows: int) -> None:
        if self.subs.get(unit) or (unit == self.first and rows < self.first_sub):
            cause = "it gave fewer rows than before, so the stream cannot be continued as it was"
            self.stop(Failure(self.node.name, cause, epoch=self.pass_id[0]))


class Units(_Fan):
    """Indexed sources, and ops on fixed groups of input rows."""

    def cut(self) -> Task | None:
        units = self.peek(self.given)
        if not units:
            self.end = END
            return None
        if self.inboxes:
            units = units[: self._gather(units)]
            if not units:
                return None
        rows = len(units) * self.node.group
        task = Task(self, self.given, units, [inbox.remove(rows) for inbox in self.inboxes])
        self.given += len(units)
        return task

    def _gather(self, units: Sequence[int]) -> int:
        """How many of these units have their input, and are worth a task."""
        group, count = self.node.group, len(units)
        for inbox in self.inboxes:
            inbox.fill(count * group)
            if inbox.rows >= count * group:
                continue
            count = inbox.rows // group
            if inbox.end is None:
                aligned = count - (units[0] + count) % self.node.align
                if aligned > 0 or inbox.nbytes() < self.stage.max_bytes // 2:
                    count = max(aligned, 0)
            elif not count:
                self.end = inbox.end
                if inbox.end is END and inbox.rows:
                    self.note(units[0] * group + inbox.rows)
                    return 1
            if not count:
                break
        return count

    def _split(self, task: Task, count: int) -> Task:
        rest = Task(self, task.order + count, task.units[count:], [], task.detail and task.detail[count:])
        task.units, task.detail = task.units[:count], task.detail and task.detail[:count]
        for port, slices in enumerate(task.inputs):
            left = deque(slices)
            task.inputs[port] = split_off(left, count * self.node.group)
            rest.inputs.append(list(left))
        return rest

    def remainder(self, task: Task, outcome: Outcome) -> Task | None:
        return self._split(task, outcome.units) if outcome.units < len(task.units) else None

    def resize(self, task: Task) -> None:
        count = self.stage.units_from(task.units[0])
        if count < len(task.units):
            self.insert_after(task, self._split(task, count))

    def publish(self, task: Task, outcome: Outcome) -> tuple[list[Slice], int]:
        slices, counts, units = task.slices, outcome.counts, task.units[: outcome.units]
        if self.node.exact or not units:
            return slices, len(units) * self.node.group
        replayed, sub = task.order < len(self.again), 0
        if replayed or (units[0] == self.first and self.first_sub):
            counts, sub = counts or [1] * len(units), self.first_sub
            slices = self.trim(slices, [(unit, 0, rows) for unit, rows in zip(units, counts)])
            for unit, rows in zip(units, counts):
                self.check_repeated(unit, rows)
            counts = [counts[0] - sub, *counts[1:]]
        if not replayed:
            rows = len(units) if counts is None else sum(counts)
            self.note(FanNote(self.out, rows, units[0], sub, counts, (units[-1] + 1, 0)))
            self.out += rows
        return slices, len(units) * self.node.group


class Fed(Units):
    """An indexed source whose indices the trainer supplies."""

    def begin(self, demand: Demand, saved: Saved) -> None:
        super().begin(demand, saved)
        self._items: deque[Any] = deque()
        self._asked: Sequence[int] | None = None
        self._dry = False

    def supply(self, items: list[Any]) -> None:
        self._dry = len(items) < len(self._asked or ())
        self._asked = None
        self._items.extend(items)

    def cut(self) -> Task | None:
        if self._asked is None and not self._dry and len(self._items) <= self.node.fed:
            self._asked = self.peek(self.given + len(self._items), self.node.fed)
            self._dry = not self._asked
            if self._asked:
                self.note(Ask(self._asked))
        units = self.peek(self.given)[: len(self._items)]
        if not units:
            self.end = END if self._dry else None
            return None
        task = Task(self, self.given, units, [], [self._items.popleft() for _ in units])
        self.given += len(units)
        return task


class Blocks(_Fan):
    """Sources that read a block from its start: a task reads on where the one before it stopped."""

    def begin(self, demand: Demand, saved: Saved) -> None:
        super().begin(demand, saved)
        self._memos = saved.get("memos", [])
        self._stop = demand.stop if self.node.count == 1 and not self.node.fallible else None

    def cut(self) -> Task | None:
        units = self.peek(self.given, 1)
        if not units:
            self.end = END
            return None
        subs = self.subs.get(units[0], ())
        stop: int | None
        if self.given < len(self.again):
            skip, stop = min(subs), max(subs) + 1
        else:
            skip, stop = min(subs, default=self.first_sub) if units[0] == self.first else 0, self._stop
        memo = next((memo for memo in reversed(self._memos) if memo[0] <= skip), None)
        self.given += 1
        if not self.peek(self.given, 1):
            self.end = END
        return Task(self, self.given, units, [], BlockDetail(skip, stop, memo))

    def max_rows(self, task: Task) -> int:
        return self.stage.units_from(task.detail.skip if self.node.count == 1 else 0)

    def remainder(self, task: Task, outcome: Outcome) -> Task | None:
        if outcome.needs == FINAL:
            self.end = END
        if outcome.needs != MORE:
            return None
        skip = task.detail.skip + outcome.units
        rest = Task(self, task.order, task.units, [], BlockDetail(skip, task.detail.stop, outcome.note))
        rest.owner = -1  # stands for whoever did the task
        return rest

    def publish(self, task: Task, outcome: Outcome) -> tuple[list[Slice], int]:
        """Here `units` counts rows read, and a skipped bad row is the last of them."""
        unit, low, slices = task.units[0], task.detail.skip, task.slices
        rows = sum([each.rows for each in slices])
        replayed = task.order <= len(self.again)
        fresh = max(low, self.first_sub) if unit == self.first else low
        if replayed or fresh > low:
            slices = self.trim(slices, [(unit, low, rows)])
        if outcome.needs != MORE and outcome.failure is None:
            self.check_repeated(unit, low + outcome.units)
        if not replayed and low + outcome.units >= fresh:
            rows = max(low + rows - fresh, 0)
            after = (unit, low + outcome.units) if outcome.needs == MORE or outcome.failure else (unit + 1, 0)
            self.note(FanNote(self.out, rows, unit, fresh, [rows], after, outcome.note))
            self.out += rows
        return slices, outcome.units


class Sequenced(Pooled):
    """An op that keeps rows between tasks. It says after each which input it needs next."""

    def begin(self, demand: Demand, saved: Saved, inputs: list[Demand]) -> None:
        self._opening: Any = (saved, demand.start, [(list(each.want), each.start) for each in inputs])
        self._needs = MORE
        self._out = demand.start or 0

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
        opening, self._opening = self._opening, None
        return Task(self, 0, (), inputs, SequenceDetail(opening, ended))

    def max_rows(self, task: Task) -> int:
        return self.stage.units_from(self._out)

    def remainder(self, task: Task, outcome: Outcome) -> Task | None:
        self._needs = outcome.needs
        if outcome.needs == DONE:
            self.end = END
        return None

    def publish(self, task: Task, outcome: Outcome) -> tuple[list[Slice], int]:
        if outcome.note is not None:
            self.note(SequenceNote(self._out, *outcome.note))
            self._out += len(outcome.note[1])
        return task.slices, 0
