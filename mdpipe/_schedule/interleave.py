"""A row from each input in turn, until all have ended. A DataLoader's workers are joined so."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from mdpipe._plan.errors import Failure
from mdpipe._plan.plan import PlanNode
from mdpipe._schedule.kind import Kind
from mdpipe._schedule.op_run import END, Item, OpRun, Slice
from mdpipe._schedule.resume import Advanced, InputRequest, JournalEntry, ResumeRequest
from mdpipe._schedule.stage import Opening
from mdpipe._schedule.task import PassId


class InterleaveRecord(TypedDict, total=False):
    lengths: list[tuple[int, int]]  # the port and the rows of each input that is known to end


@dataclass(frozen=True)
class PortEnded(JournalEntry):
    port: int
    rows: int


def _turns_taken(inputs: int, rows: int, lengths: dict[int, int]) -> list[int]:
    """How many of the first `rows` each input gave."""
    limits = [lengths.get(port, rows) for port in range(inputs)]
    rounds = bisect_right(range(rows + 1), rows, key=lambda n: sum(min(n, most) for most in limits)) - 1
    taken = [min(rounds, most) for most in limits]
    for port in [port for port in range(inputs) if limits[port] > rounds][: rows - sum(taken)]:
        taken[port] += 1
    return taken


@dataclass(frozen=True)
class Interleave(Kind[InterleaveRecord, PortEnded]):
    """It must be the last op, so that no row is ever wanted again."""

    pooled = False
    one_to_one: bool = False

    def rows_in(self, inputs: int) -> float | None:
        return 1 / inputs

    def advance(
        self,
        node: PlanNode,
        pass_id: PassId,
        request: ResumeRequest,
        record: InterleaveRecord,
        entries: Sequence[PortEnded],
    ) -> Advanced[InterleaveRecord, PortEnded]:
        assert not request.again and request.start is not None
        lengths = dict(record.get("lengths", ())) | {entry.port: entry.rows for entry in entries}
        taken = _turns_taken(len(node.inputs), request.start, lengths)
        inputs = [InputRequest(port, pass_id, ResumeRequest((), rows)) for port, rows in enumerate(taken)]
        return Advanced({"lengths": list(lengths.items())}, inputs)

    def open(self, opening: Opening[InterleaveRecord]) -> OpRun:
        return InterleaveRun(opening)


class InterleaveRun(OpRun):
    """With no fixed order, an input that has no row ready loses its turn."""

    def __init__(self, opening: Opening[InterleaveRecord]) -> None:
        self._id, self._notify, self._ordered = opening.id, opening.notify, opening.ordered
        self._inputs = opening.open_inputs()
        self._taken = [each.request.start or 0 for each in opening.inputs]
        self._turns = deque(sorted(range(len(self._inputs)), key=self._taken.__getitem__))
        self._rest: dict[int, Slice] = {}

    def pull(self) -> Item | None:
        for _ in range(len(self._turns)):
            port = self._turns[0]
            item = self._rest.pop(port, None) or self._inputs[port].pull()
            if item is END:
                self._notify(PortEnded(self._id, self._turns.popleft(), self._taken[port]))
                continue
            if isinstance(item, Failure) or (item is None and self._ordered):
                return item
            self._turns.rotate(-1)
            if isinstance(item, Slice):
                if item.rows > 1 and self._ordered and len(self._turns) > 1:
                    self._rest[port], item = item, item.split(1)
                self._taken[port] += item.rows
                return item
        return None if self._turns else END

    def close(self) -> None:
        while self._rest:
            self._rest.popitem()[1].drop()
        for run in self._inputs:
            run.close()

    def settled(self) -> bool:
        return all(run.settled() for run in self._inputs)
