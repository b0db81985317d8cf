"""`pack`: sequences joined, and cut again to one length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdpipe._ops.buffered import Arrangement, Buffer, BufferedOp, Row, unknown_length
from mdpipe._ops.context import Sink
from mdpipe._ops.keys import HASH, SOURCE
from mdpipe._ops.op import Length
from mdpipe._plan.errors import Fatal
from mdpipe._seeding.draws import combine
from mdpipe._shm import promotion


@dataclass(eq=False)
class PackOp(BufferedOp):
    """A sequence may span outputs. Its mark is the number of its elements that earlier outputs took."""

    column: str
    size: int
    drop_remainder: bool
    unbatches = True

    def length(self, inputs: Sequence[Length]) -> Length:
        return unknown_length(inputs)

    def fingerprint(self) -> Any:
        return [self.column, self.size, self.drop_remainder]

    def arrange(self, state: Buffer) -> Arrangement:
        (port,), used = state.ports, state.mark
        ids: list[int] = []
        room = self.size
        while port.ids or (yield from port.wait()):
            ids.append(port.ids.popleft())
            row = state.rows[ids[-1]]
            state.task.at = row.key
            value = row.value(self.column) if row.names else np.empty(0)
            if not isinstance(value, np.ndarray) or not value.ndim:
                raise Fatal(f"column {self.column!r} must hold sequences of numbers, not {value!r:.80}")
            while len(value) - used >= room:
                used += room
                carried = used < len(value)
                yield ids, used * carried
                ids, room = ids[-1:] if carried else [], self.size
            room, used = room - (len(value) - used), 0
        if room < self.size and not self.drop_remainder:
            yield ids, 0

    def assemble(self, state: Buffer, sink: Sink, rows: list[Row], number: int, mark: int) -> None:
        pieces, room, start = [], self.size, mark
        for row in rows:
            if row.names and len(piece := row.value(self.column)[start : start + room]):
                pieces.append(piece)
                room -= len(piece)
            start = 0
        key = rows[0].key
        sink.add((key[HASH] ^ combine(mark), *key[SOURCE:]), (self.column,), (promotion.concatenate(pieces),))
