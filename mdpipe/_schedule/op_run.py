"""An op's output for one pass, as the op after it sees it: slices of chunks, known only by their counts."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from mdpipe._plan.errors import Failure
from mdpipe._schedule.task import Piece


class End(enum.Enum):
    END = "end"


END = End.END


class Producer(Protocol):
    def taken(self, rows: int) -> None:
        """One result has left its ring."""


class Chunk:
    """Rows that one worker published. `free` is called when no slice of them is left."""

    __slots__ = ("body", "free", "nbytes", "refs", "rows", "slots")

    def __init__(
        self, rows: int, nbytes: int, slots: tuple[Any, ...], body: Any, free: Callable[[Chunk], None]
    ) -> None:
        self.rows = rows
        self.nbytes = nbytes
        self.slots = slots
        self.body = body
        self.free = free
        self.refs = 0


class Slice:
    """Some rows of a chunk, with the changes of columns that their reader must apply."""

    __slots__ = ("chunk", "edits", "ends", "rows", "start")

    def __init__(self, chunk: Chunk, start: int, rows: int, edits: tuple[object, ...] = ()) -> None:
        chunk.refs += 1
        self.chunk = chunk
        self.start = start
        self.rows = rows
        self.edits = edits
        # On the last slice of a result: whose ring it is in, and the rows of the whole result.
        self.ends: tuple[Producer, int] | None = None

    def piece(self) -> Piece:
        return self.chunk.body, self.start, self.start + self.rows, self.edits

    def split(self, rows: int) -> Slice:
        """Cut off the first rows, and return them."""
        front = Slice(self.chunk, self.start, rows, self.edits)
        self.start += rows
        self.rows -= rows
        return front

    def take(self) -> None:
        if self.ends is not None:
            (producer, rows), self.ends = self.ends, None
            producer.taken(rows)

    def drop(self) -> None:
        self.take()
        self.chunk.refs -= 1
        if not self.chunk.refs:
            self.chunk.free(self.chunk)


def split_off(slices: deque[Slice], rows: int) -> list[Slice]:
    front = []
    while rows > 0 and slices:
        front.append(slices.popleft() if slices[0].rows <= rows else slices[0].split(rows))
        rows -= front[-1].rows
    return front


Item = Slice | End | Failure


class OpRun(ABC):
    """One pass of one op."""

    @abstractmethod
    def pull(self) -> Item | None:
        """The next item, or None if it is not ready. Nothing follows END or a failure."""

    @abstractmethod
    def close(self) -> None:
        """Drop all that was prefetched. May be called twice."""

    @abstractmethod
    def settled(self) -> bool:
        """Whether it will open no more passes, so that a later one can queue up behind it."""


class Inbox:
    """Input that an op has taken from the ring before it, and not yet given to a worker."""

    def __init__(self, run: OpRun) -> None:
        self.run = run
        self.slices: deque[Slice] = deque()
        self.rows = 0
        self.end: End | Failure | None = None

    def fill(self, rows: int) -> None:
        while self.rows < rows and self.end is None:
            item = self.run.pull()
            if item is None:
                return
            if isinstance(item, Slice):
                item.take()
                self.slices.append(item)
                self.rows += item.rows
            else:
                self.end = item
                self.run.close()

    def nbytes(self) -> int:
        return sum(each.chunk.nbytes * each.rows // each.chunk.rows for each in self.slices)

    def remove(self, rows: int) -> list[Slice]:
        self.rows -= min(rows, self.rows)
        return split_off(self.slices, rows)

    def close(self) -> None:
        for each in self.remove(self.rows):
            each.drop()
        self.run.close()


class RunQueue:
    """Runs that follow one another. The next is opened early, so that no pool runs dry between."""

    def __init__(self, first: int, stop: int | None, open_run: Callable[[int], OpRun]) -> None:
        self.number = first
        self._next = first
        self._stop = stop
        self._open_run = open_run
        self._open: deque[OpRun] = deque()

    def current(self) -> OpRun | None:
        while len(self._open) < 2 and not self._all_opened() and (not self._open or self._open[0].settled()):
            self._open.append(self._open_run(self._next))
            self._next += 1
        return self._open[0] if self._open else None

    def next(self) -> None:
        self._open.popleft().close()
        self.number += 1

    def close(self) -> None:
        self._stop = self._next
        while self._open:
            self._open.popleft().close()

    def settled(self) -> bool:
        return self._all_opened() and all(run.settled() for run in self._open)

    def _all_opened(self) -> bool:
        return self._stop is not None and self._next >= self._stop
