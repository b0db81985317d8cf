"""`shuffle`: a buffer from which rows leave at random."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mdpipe._ops.buffered import Arrangement, Buffer, BufferedOp, draw_key, draws_from
from mdpipe._plan.plan import BufferInfo
from mdpipe._seeding.draws import combine, keyed


@dataclass(eq=False)
class ShuffleOp(BufferedOp):
    """Output t is the row at place `draw(t) % size` of the buffer, and input `t + size` takes that place.

    A row's place thus follows from its number, which is how a resumed buffer is filled again.
    """

    size: int
    reorders = True

    def draws_order(self) -> bool:
        return True

    def fingerprint(self) -> Any:
        return self.size

    def buffer_info(self) -> BufferInfo:
        return BufferInfo(
            f"{self.size:,}-row shuffle buffer",
            "use a smaller buffer_size",
            self.size,
        )

    def arrange(self, state: Buffer) -> Arrangement:
        (port,), key, size = state.ports, draw_key(state), self.size
        draws, buffer = draws_from(key, state.number), dict[int, int]()
        while len(buffer) < size and (port.ids or (yield from port.wait())):
            names = np.array([port.ids.popleft() for _ in range(min(len(port.ids), size - len(buffer)))])
            places = (keyed(key, np.maximum(names - size, 0)) % np.uint64(size)).astype(np.int64)
            buffer.update(zip(np.where(names < size, names, places).tolist(), names.tolist()))
        while len(buffer) == size:
            place = next(draws) % size
            yield (buffer.pop(place),), 0
            if port.ids or (yield from port.wait()):
                buffer[place] = port.ids.popleft()
        left = np.array(list(buffer.values()), np.int64)
        for name in left[np.argsort(keyed(combine(key), left))].tolist():
            yield (name,), 0
