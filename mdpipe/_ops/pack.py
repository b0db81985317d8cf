"""`pack`: documents joined into rows of one length. Here they are cut wherever a row ends."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._ops import pack_tape
from mdpipe._ops.buffered import Arrangement, Buffer, BufferedOp, Row, unknown_length
from mdpipe._ops.context import Sink, TaskContext
from mdpipe._ops.keys import HASH, SOURCE
from mdpipe._ops.op import Length
from mdpipe._plan.errors import Fatal
from mdpipe._plan.traits import Traits
from mdpipe._schedule.buffered import Buffered, BufferedInput
from mdpipe._schedule.task import MORE
from mdpipe._seeding.draws import combine
from mdpipe._shm import promotion
from mdpipe._shm.columns import Dense
from mdpipe._shm.row_batch import RowBatch

SEGMENT_COLUMNS = ("segment_ids", "positions")
_LEAST_FOR_TAPE = 16  # documents in a task


@dataclass(eq=False)
class PackOp(BufferedOp):
    """A document may span outputs. Its mark is the number of its elements that earlier outputs took."""

    columns: tuple[str, ...]
    size: int
    drop_remainder: bool
    segments: bool = False
    pad_values: tuple[Any, ...] | None = None  # for each column; None: a row that is not full stays short
    _tape: pack_tape.Tape | None = field(default=None, init=False)  # if so, it has all the held documents
    unbatches = True

    def traits(self) -> Traits:
        return Buffered(cuts_rows=True)

    def length(self, inputs: Sequence[Length]) -> Length:
        return unknown_length(inputs)

    def fingerprint(self) -> Any:
        if len(self.columns) == 1 and not self.segments and self.pad_values is None:
            return [self.columns[0], self.size, self.drop_remainder]  # as the first release's states have it
        return [self.columns, self.size, self.drop_remainder, self.segments, repr(self.pad_values)]

    def output_columns(self) -> tuple[str, ...]:
        return self.columns + SEGMENT_COLUMNS * self.segments

    def measure(self, state: Buffer, name: int) -> int:
        """The length of a document; 0 for the placeholder of a bad row."""
        row = state.rows[name]
        if not row.names:
            return 0
        state.task.at = row.key
        length = -1
        for column in self.columns:
            value = row.value(column)
            if not isinstance(value, np.ndarray) or not value.ndim:
                raise Fatal(f"column {column!r} must hold sequences of numbers, not {value!r:.80}")
            if 0 <= length != len(value):
                raise Fatal(
                    f"columns that are packed together must be equally long, and {self.columns[0]!r} has "
                    f"{length} elements, {column!r} {len(value)}"
                )
            length = len(value)
        return length

    def run(self, task: TaskContext) -> None:
        if task.detail(BufferedInput).start is not None:
            self._tape = None
        elif self._run_on_tape(task):
            return
        if self._tape is not None:
            state, (port,) = self._pass, self._pass.ports
            state.rows = dict(self._tape.rows(self.columns))
            port.ids, self._steps, self._tape = deque(state.rows), self.arrange(state), None
        super().run(task)

    def _taped(self, task: TaskContext) -> pack_tape.Tape | None:
        """The held documents and the task's, if they suit a tape."""
        state, given = self._pass, task.inputs[0]
        if self._tape is not None and not given:
            return self._tape
        if self._tape is not None:
            parts: list[pack_tape.Tape | None] = [self._tape]
        elif state.replaying or state.spans or sum(each.rows for each in given) < _LEAST_FOR_TAPE:
            return None
        else:
            parts = [pack_tape.tape_of_row(*pair, self.columns) for pair in state.rows.items()]
        first_ids = accumulate((each.rows for each in given), initial=state.ports[0].next)
        parts += [pack_tape.tape_of(each, self.columns, first) for each, first in zip(given, first_ids)]
        return pack_tape.joined(parts)

    def _run_on_tape(self, task: TaskContext) -> bool:
        """False, with nothing changed, if this task must go a row at a time."""
        state, (port,), (ended,) = self._pass, self._pass.ports, task.detail(BufferedInput).ended
        if (tape := self._taped(task)) is None:
            return False
        full = (len(tape.values[0]) - state.mark) // self.size
        row_bytes = self.size * sum(max(8, each.itemsize) for each in tape.values)  # a pad value may widen it
        if (ended and not full) or row_bytes > task.max_row_bytes:
            return False
        port.next += sum(each.rows for each in task.inputs[0])
        rows = min(full, task.spec.max_rows, max(1, task.spec.max_bytes // row_bytes))
        self._tape, state.rows = tape, {}
        task.needs = MORE if ended or rows < full else port.number
        if rows:
            keys, values, picks, following, self._tape = pack_tape.cut(
                tape, state.mark, rows, self.size, self.segments
            )
            for at, fill in enumerate(self.pad_values or ()):
                values[at] = _padded(values[at], 0, fill)
            task.add(RowBatch.of(keys, self.output_columns(), list(map(Dense, values))), 0)
            if task.node.follows_mix:
                taken = np.append(tape.ids, port.next)[following].tolist()
                picks = picks._replace(taken=[(count, False) for count in taken])
            task.progress, state.number, state.mark = picks, state.number + rows, picks.marks[-1]
        return True

    def arrange(self, state: Buffer) -> Arrangement:
        (port,), used = state.ports, state.mark
        ids: list[int] = []
        room = self.size
        while port.ids or (yield from port.wait()):
            ids.append(port.ids.popleft())
            length = self.measure(state, ids[-1])
            while length - used >= room:
                used += room
                carried = used < length
                yield ids, used * carried
                ids, room = ids[-1:] if carried else [], self.size
            room, used = room - (length - used), 0
        if room < self.size and not self.drop_remainder:
            yield ids, 0

    def assemble(self, state: Buffer, sink: Sink, rows: list[Row], number: int, mark: int) -> None:
        first, *others = self.columns
        key, room, start = rows[0].key, self.size, mark
        pieces, sizes, cuts = [], list[int](), []
        for row in rows:
            if row.names and (size := len(piece := row.value(first)[start : start + room])):
                pieces.append(piece)
                if others:
                    cuts.append((row, slice(start, start + size)))
                spans = state.spans and state.spans.get(row.key[HASH])
                sizes += _between_gaps(spans, start, start + size) if spans else (size,)
                room -= size
            start = 0
        columns = [pieces, *([row.value(name)[cut] for row, cut in cuts] for name in others)]
        values = list(map(promotion.concatenate, columns))
        if self.pad_values is None:
            room = 0
        else:
            values = [_padded(value, room, fill) for value, fill in zip(values, self.pad_values)]
        if self.segments:
            values += _segments(sizes, room)
        sink.add((key[HASH] ^ combine(mark), *key[SOURCE:]), self.output_columns(), values)

    def cut_down(self, row: Row, spans: Sequence[Sequence[Any]]) -> Row:
        values = [
            promotion.concatenate([value[start:stop] for start, stop in spans])
            if name in self.columns
            else value
            for name, value in zip(row.names, row.values)
        ]
        return row._replace(values=tuple(values))


def _between_gaps(spans: Sequence[Sequence[Any]], start: int, stop: int) -> list[int]:
    """The sizes of the segments in a part of a document from which other ranks have used some pieces."""
    gaps = accumulate(high - low for low, high in spans[:-1])
    return [high - low for low, high in pairwise([start, *(at for at in gaps if start < at < stop), stop])]


def _padded(value: NDArray[Any], room: int, fill: Any) -> NDArray[Any]:
    if fill:  # a full row takes the wider type too, so that a column's type does not vary
        value = value.astype(promotion.with_room_for(fill, value.dtype), copy=False)
    if not room:
        return value
    return promotion.concatenate([value, np.full((room, *value.shape[1:]), fill, value.dtype)])


def _segments(sizes: list[int], room: int) -> list[NDArray[np.int32]]:
    """Each element's segment, from 1, and its position in that. Both are 0 in the padding."""
    counts = np.array([*sizes, room])
    ids = np.array([*range(1, len(counts)), 0], np.int32).repeat(counts)
    positions = np.arange(len(ids), dtype=np.int32)
    positions -= np.array([0, *accumulate(sizes)], np.int32).repeat(counts)
    positions[len(ids) - room :] = 0
    return [ids, positions]
