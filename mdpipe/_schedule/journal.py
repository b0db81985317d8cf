"""The trainer's side of resuming: it gathers the ops' entries, and sums them up into their records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from mdpipe._plan.plan import PlanNode
from mdpipe._schedule import handover, mixing
from mdpipe._schedule.kind import kind_of
from mdpipe._schedule.resume import STANDING, JournalEntry, Records, ResumeRequest, RunId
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
        asked: dict[int, dict[PassId, ResumeRequest]] = defaultdict(dict)  # by node
        held_rows = 0
        unvisited: list[tuple[PlanNode, PassId, ResumeRequest]] = [
            (self._root, (epoch,), ResumeRequest((), step))
        ]
        while unvisited:
            node, pass_id, request = unvisited.pop()
            run = node.number, pass_id
            own = handover.own_request(handover.handed_to(self.records, run), request)
            record = handover.record_of(self.records, run)
            done = kind_of(node).advance(node, pass_id, own, record, entries.pop(run, ()))
            if done.record:
                result.records[run] = done.record
            if done.indices is not None:
                result.indices[run] = done.indices
            result.add(done.later)
            unvisited += [(node.inputs[port], below, wanted) for port, below, wanted in done.inputs]
            asked[node.number][pass_id] = request
            held_rows += len(request.again)

        def is_ahead(run: RunId) -> bool:
            number, pass_id = run
            return pass_id[0] >= epoch and pass_id > max(asked[number], default=())

        for (number, pass_id), record in self.records.items():
            if pass_id == STANDING and (kept := handover.still_needed(record, epoch, asked[number])):
                result.records[number, STANDING] = kept
        for mix, stop in mixing.mixes(self._root):
            for run in {*self.records, *entries} - {*result.records}:
                if run[0] == mix.number and run[1] != STANDING and (run in self.records or not is_ahead(run)):
                    counts = mixing.gave(mix, self.records.get(run, {}), entries.pop(run, ()), stop)
                    mixing.add_to_total(result.records, mix, counts)
        for run, prefetched in entries.items():
            if is_ahead(run):
                result.add(prefetched)
        # Advancing costs time for each buffered row, so it is done more seldom behind a large buffer.
        result._advance_at = len(result._entries) + _ADVANCE_EVERY + held_rows // 512
        return result
