"""The order of work in a running plan. It does none itself: a back end runs the tasks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mdpipe._plan.cursor import Cursor, Demand, Folded, Place, fold, part_of
from mdpipe._plan.cutting import Blocks, Fed, Sequenced, Units
from mdpipe._plan.errors import Failure
from mdpipe._plan.graph import POOLED, Kind, Node, Plan
from mdpipe._plan.placement import open_fused
from mdpipe._plan.stages import Stage
from mdpipe._plan.streams import END, Chunk, Interleaved, Item, Joined, Parts, Stream, Trimmed
from mdpipe._plan.work import PassId


class Flow:
    def __init__(self, plan: Plan, free: Callable[[Chunk], None]) -> None:
        self.stages = [Stage(node, plan.settings, free) for node in plan.stages]
        self.notes: list[tuple[Place, Any]] = []  # for the trainer, ahead of the rows that they explain
        self._plan = plan
        self._cursor = Cursor(0, 0, 0, {})
        self._epochs: Parts | None = None

    def rewind(self, cursor: Cursor, stop_epoch: int | None) -> None:
        """Drop all prefetched work and go on from the cursor."""
        self.close()
        self._cursor = cursor
        self.notes = []

        def open_epoch(epoch: int) -> Stream:
            return self._open(self._plan.root, (epoch,), Demand((), cursor.step * (epoch == cursor.epoch)))

        self._epochs = Parts(cursor.epoch, stop_epoch, open_epoch)
        self._epochs.current()

    @property
    def epoch(self) -> int:
        """The epoch that `pull` gives rows of."""
        return self._epochs.number if self._epochs else self._cursor.epoch

    def pull(self) -> Item | None:
        """Rows for the trainer, with END after each epoch."""
        stream = self._epochs.current() if self._epochs else None
        if stream is None or self._epochs is None:
            return None
        item = stream.pull()
        if item is END:
            self._epochs.advance()
            self._epochs.current()
        elif isinstance(item, Failure):
            self.close()
        return item

    def changed(self) -> bool:
        """Whether a pass began or ended since the last call: that can unblock any stage."""
        changed = False
        for stage in self.stages:
            changed |= stage.changed
            stage.changed = False
        return changed

    def supply(self, place: Place, items: list[Any]) -> None:
        for stage in self.stages:
            for stream in stage.streams:
                if isinstance(stream, Fed) and (stream.node.number, stream.pass_id) == place:
                    stream.supply(items)

    def close(self) -> None:
        if self._epochs is not None:
            self._epochs.close()

    def _open(self, node: Node, pass_id: PassId, demand: Demand) -> Stream:
        place = (node.number, pass_id)
        folded = fold(node, pass_id, demand, self._cursor.saved.get(place, {}), [])

        def note(content: Any) -> None:
            self.notes.append((place, content))

        if node.kind in (Kind.REPEAT, Kind.CONCAT):
            return self._join(node, pass_id, demand, folded, note)
        inputs = [self._open(node.inputs[port], below, asked) for port, below, asked in folded.inputs]
        if node.fused:
            return open_fused(node, pass_id, demand, inputs)
        if node.kind is Kind.INTERLEAVE:
            taken = [asked.start or 0 for _, _, asked in folded.inputs]
            return Interleaved(inputs, taken, self._plan.settings.ordered, note)
        if node.kind not in POOLED:
            skip = node.count if node.kind is Kind.SKIP and folded.inputs[0][2].start == 0 else 0
            limit = None
            if node.kind is Kind.TAKE and node.count is not None:
                limit = len(demand.want) + (0 if demand.start is None else max(node.count - demand.start, 0))
            return Trimmed(inputs[0], skip or 0, limit, node.edit)
        arguments = (self.stages[node.stage], self._cursor.seed, pass_id, inputs, note)
        if node.kind is Kind.SEQUENCE:
            sequenced = Sequenced(*arguments)
            sequenced.begin(demand, folded.saved, [asked for _, _, asked in folded.inputs])
            return sequenced
        stream = (Blocks if node.kind is Kind.BLOCKS else Fed if node.fed else Units)(*arguments)
        stream.begin(demand, folded.saved)
        return stream

    def _join(
        self, node: Node, pass_id: PassId, demand: Demand, folded: Folded, note: Callable[[Any], None]
    ) -> Stream:
        part, part_start = folded.saved["parts"][-1]
        going_on = {(port, below): asked for port, below, asked in folded.inputs if asked.start is not None}
        replays = [
            self._open(node.inputs[p], b, asked) for p, b, asked in folded.inputs if asked.start is None
        ]

        def open_part(number: int) -> Stream:
            port, below = part_of(node, pass_id, number)
            return self._open(node.inputs[port], below, going_on.get((port, below), Demand()))

        parts = Parts(part, part if demand.start is None else node.count, open_part)
        ordinal = (demand.start or 0) - len(demand.want)
        return Joined(replays, parts, node.count is None, part_start, ordinal, note)
