"""Rows on their way between ops, and the bookkeeping ops, which move them without reading them.

A stream is one node's output for one pass. It knows row counts alone.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from mdpipe._plan.errors import Failure
from mdpipe._plan.graph import Edit
from mdpipe._plan.work import Fused, Piece


class End(enum.Enum):
    END = "end"


END = End.END


class Ticket(Protocol):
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
    __slots__ = ("chunk", "edits", "rows", "start", "ticket")

    def __init__(self, chunk: Chunk, start: int, rows: int, edits: tuple[Edit | Fused, ...] = ()) -> None:
        chunk.refs += 1
        self.chunk = chunk
        self.start = start
        self.rows = rows
        self.edits = edits
        self.ticket: tuple[Ticket, int] | None = None  # on the last slice of a result

    def piece(self) -> Piece:
        return self.chunk.body, self.start, self.start + self.rows, self.edits

    def split(self, rows: int) -> Slice:
        """Cut off the first rows, and return them."""
        front = Slice(self.chunk, self.start, rows, self.edits)
        self.start += rows
        self.rows -= rows
        return front

    def take(self) -> None:
        if self.ticket is not None:
            self.ticket[0].taken(self.ticket[1])
            self.ticket = None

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


class Stream(ABC):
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

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.slices: deque[Slice] = deque()
        self.rows = 0
        self.end: End | Failure | None = None

    def fill(self, rows: int) -> None:
        while self.rows < rows and self.end is None:
            item = self.stream.pull()
            if item is None:
                return
            if isinstance(item, Slice):
                item.take()
                self.slices.append(item)
                self.rows += item.rows
            else:
                self.end = item
                self.stream.close()

    def nbytes(self) -> int:
        return sum(each.chunk.nbytes * each.rows // each.chunk.rows for each in self.slices)

    def remove(self, rows: int) -> list[Slice]:
        self.rows -= min(rows, self.rows)
        return split_off(self.slices, rows)

    def close(self) -> None:
        for each in self.remove(self.rows):
            each.drop()
        self.stream.close()


class Trimmed(Stream):
    """Take, skip, rename and project: drops `skip` rows, then passes `limit`."""

    def __init__(self, source: Stream, skip: int, limit: int | None, edit: Edit | Fused | None) -> None:
        self._source = source
        self._skip = skip
        self._limit = limit
        self._edit = edit

    def pull(self) -> Item | None:
        if self._limit == 0:
            self.close()
            return END
        while isinstance(item := self._source.pull(), Slice):
            if self._skip >= item.rows:
                self._skip -= item.rows
                item.drop()
                continue
            if self._skip:
                item.split(self._skip).drop()
                self._skip = 0
            if self._limit is not None:
                item.rows = min(item.rows, self._limit)
                self._limit -= item.rows
                if not self._limit:
                    self.close()
            if self._edit is not None:
                item.edits += (self._edit,)
            break
        return item

    def close(self) -> None:
        self._source.close()

    def settled(self) -> bool:
        return self._source.settled()


class Given(Stream):
    """Chunks that are all there from the start."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._chunks = iter(chunks)

    def pull(self) -> Item | None:
        chunk = next(self._chunks, None)
        return END if chunk is None else Slice(chunk, 0, chunk.rows)

    def close(self) -> None:
        self._chunks = iter(())

    def settled(self) -> bool:
        return True


class Interleaved(Stream):
    """A row from each input in turn. Unless `ordered`, one that has none ready loses its turn."""

    def __init__(
        self, inputs: list[Stream], taken: list[int], ordered: bool, note: Callable[[Any], None]
    ) -> None:
        self._inputs = inputs
        self._taken = taken
        self._ordered = ordered
        self._note = note
        self._turns = deque(sorted(range(len(inputs)), key=taken.__getitem__))
        self._rest: dict[int, Slice] = {}

    def pull(self) -> Item | None:
        for _ in range(len(self._turns)):
            port = self._turns[0]
            item = self._rest.pop(port, None) or self._inputs[port].pull()
            if item is END:
                self._note([self._turns.popleft(), self._taken[port]])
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
        for stream in self._inputs:
            stream.close()

    def settled(self) -> bool:
        return all(stream.settled() for stream in self._inputs)


class Parts:
    """Streams that follow one another. The next is opened early, so that no pool runs dry between."""

    def __init__(self, first: int, stop: int | None, open_part: Callable[[int], Stream]) -> None:
        self.number = first
        self._next = first
        self._stop = stop
        self._open_part = open_part
        self._open: deque[Stream] = deque()

    def current(self) -> Stream | None:
        while len(self._open) < 2 and not self._all_opened() and (not self._open or self._open[0].settled()):
            self._open.append(self._open_part(self._next))
            self._next += 1
        return self._open[0] if self._open else None

    def advance(self) -> None:
        self._open.popleft().close()
        self.number += 1

    def close(self) -> None:
        self._stop = self._next
        while self._open:
            self._open.popleft().close()

    def settled(self) -> bool:
        return self._all_opened() and all(stream.settled() for stream in self._open)

    def _all_opened(self) -> bool:
        return self._stop is not None and self._next >= self._stop


class Joined(Stream):
    """Repeat and concat. `ordinal` is that of the next new row, less the rows that are wanted again."""

    def __init__(
        self,
        replays: list[Stream],
        parts: Parts,
        endless: bool,
        part_start: int,
        ordinal: int,
        note: Callable[[Any], None],
    ) -> None:
        self._replays = deque(replays)
        self._parts = parts
        self._endless = endless
        self._part_start = part_start
        self._ordinal = ordinal
        self._note = note
        parts.current()

    def pull(self) -> Item | None:
        while stream := self._replays[0] if self._replays else self._parts.current():
            item = stream.pull()
            if isinstance(item, Slice):
                self._ordinal += item.rows
            if item is not END:
                return item
            if self._replays:
                self._replays.popleft().close()
            elif self._endless and self._ordinal == self._part_start:
                break  # repeating nothing for ever would hang
            else:
                self._parts.advance()
                self._part_start = self._ordinal
                self._note([self._parts.number, self._ordinal])
        return END

    def close(self) -> None:
        while self._replays:
            self._replays.popleft().close()
        self._parts.close()

    def settled(self) -> bool:
        return self._parts.settled()
