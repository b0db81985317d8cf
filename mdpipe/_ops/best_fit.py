"""`pack(strategy="best_fit")`: rows of whole documents, chosen to leave the least padding."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from mdpipe._ops.buffered import Arrangement, Buffer
from mdpipe._ops.context import TaskContext
from mdpipe._ops.pack import PackOp


class _Window:
    """The documents to choose from. Their lengths are bits of an integer, so a search is a few shifts."""

    def __init__(self, size: int) -> None:
        self.lengths: OrderedDict[int, int] = OrderedDict()  # by id, oldest first
        self._size = size
        self._by_length: dict[int, deque[int]] = defaultdict(deque)
        self._bits = 0  # bit n: some document has the length n
        self._mirrored = 0  # the same, at bit size - n

    def add(self, name: int, length: int) -> None:
        self.lengths[name] = length
        if 0 < length < self._size:
            if not (same := self._by_length[length]):
                self._flip(length)
            same.append(name)

    def _flip(self, length: int) -> None:
        self._bits ^= 1 << length
        self._mirrored ^= 1 << (self._size - length)

    def take(self, length: int) -> int:
        """The oldest document of this length."""
        same = self._by_length[length]
        name = same.popleft()
        if not same:
            self._flip(length)
        del self.lengths[name]
        return name

    def take_oldest(self) -> tuple[int, int]:
        name, length = next(iter(self.lengths.items()))
        if 0 < length < self._size:
            self.take(length)
        else:
            del self.lengths[name]
        return name, length

    def best(self, room: int) -> int:
        """The length to add next, or 0: one that fills the room, else one of a pair that does, else the
        longest that fits."""
        fitting = self._bits & ((2 << room) - 1)
        if not fitting >> room and (pairs := fitting & (self._mirrored >> (self._size - room))):
            longer = pairs.bit_length() - 1
            if 2 * longer != room or len(self._by_length[longer]) > 1:
                return longer
        return max(fitting.bit_length() - 1, 0)


@dataclass(eq=False)
class BestFitOp(PackOp):
    """The oldest document opens each row, so none waits long, and the rest is filled from those after it.

    A document that is longer than a row gives full rows first, and what is left of it opens the next. The
    window is always the first `window` documents that are not used up, which is how a resume rebuilds it.
    """

    window: int = 1

    def fingerprint(self) -> Any:
        return [*super().fingerprint(), "best_fit", self.window]

    def _run_on_tape(self, task: TaskContext) -> bool:
        return False

    def _refill(self, state: Buffer, window: _Window) -> Generator[int, None, None]:
        (port,) = state.ports
        while len(window.lengths) < self.window and (port.ids or (yield from port.wait())):
            name = port.ids.popleft()
            window.add(name, self.measure(state, name))

    def arrange(self, state: Buffer) -> Arrangement:
        window, used = _Window(self.size), state.mark
        while True:
            ids: list[int] = []
            length = 0
            while not length:  # empty documents are used up with the next one
                yield from self._refill(state, window)
                if not window.lengths:
                    return
                name, length = window.take_oldest()
                ids.append(name)
            while length - used > self.size:
                used += self.size
                yield ids, used
                ids = [name]
            room, used = self.size - (length - used), 0
            while room:
                if 2 * len(window.lengths) < self.window:
                    yield from self._refill(state, window)
                if not (length := window.best(room)):
                    break
                ids.append(window.take(length))
                room -= length
            yield ids, 0
