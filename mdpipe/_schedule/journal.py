"""The trainer's side of resuming: it gathers the ops' entries, and sums them up into their records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from mdpipe._plan.plan import PlanNode
from mdpipe._schedule.kind import kind_of
from mdpipe._schedule.resume import JournalEntry, Records, ResumeRequest, RunId
from mdpipe._schedule.task import PassId

_ADVANCE_EVERY = 32  # entries


class Journal:
    """The records as of some step, and the entries since.

    Entries are only ever added, and `advance` makes a new journal. So one that another thread or a signal
    handler is reading stays valid, with no lock.
    """

    def __init__(self, root: PlanNode, records: Records) -> None:
        self.records = records
        self.indices: dict[RunId, ResumeRequest] = {}  # what a rewind to that step would ask of each sampler
        self._root = root
        self._entries: list[JournalEntry] = []
        self._advance_at = _ADVANCE_EVERY

    def add(self, entries: Iterable[JournalEntry]) -> None:
        self._entries += entries

    def is_due(self) -> bool:
        return len(self._entries) >= self._advance_at

    def advance(self, epoch: int, step: int) -> Journal:
        """The journal after the first `step` rows of the epoch. It walks from the last op to the sources."""
        entries: dict[RunId, list[JournalEntry]] = defaultdict(list)
        for entry in self._entries[:]:
            entries[entry.run].append(entry)
        result = Journal(self._root, {})
        newest: dict[int, PassId] = {}  # by node
        held_rows = 0
        unvisited: list[tuple[PlanNode, PassId, ResumeRequest]] = [
            (self._root, (epoch,), ResumeRequest((), step))
        ]
        while unvisited:
            node, pass_id, request = unvisited.pop()
            run = node.number, pass_id
            done = kind_of(node).advance(
                node, pass_id, request, self.records.get(run, {}), entries.pop(run, ())
            )
            if done.record:
                result.records[run] = done.record
            if done.indices is not None:
                result.indices[run] = done.indices
            result.add(done.later)
            unvisited += [(node.inputs[port], below, asked) for port, below, asked in done.inputs]
            newest[node.number] = max(pass_id, newest.get(node.number, pass_id))
            held_rows += len(request.again)
        for (number, pass_id), prefetched in entries.items():
            if pass_id[0] >= epoch and pass_id > newest.get(number, ()):
                result.add(prefetched)
        # Advancing costs time for each buffered row, so it is done more seldom behind a large buffer.
        result._advance_at = len(result._entries) + _ADVANCE_EVERY + held_rows // 512
        return result
