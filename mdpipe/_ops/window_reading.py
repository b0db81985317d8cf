"""Reading one rank's rows of a window, ahead of need where the reader allows threads."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from mdpipe._ops.read_ahead import Jobs
from mdpipe._ops.window_order import UNKNOWN, Deal, Ints, Runs
from mdpipe._plan.errors import Fatal
from mdpipe._readers.contract import SplitReader, Unreadable, checked, copied, is_built_in
from mdpipe._shm import promotion
from mdpipe._shm.columns import Values

Piece = list[Values] | Unreadable
OpenSplit = Callable[[int, int], Iterator[Piece]]

_GAP_BYTES = 2**16  # other ranks' rows are read and dropped, where that saves a request and costs no more
_REQUEST_SHARE = 64  # of a window, at most


class Held(NamedTuple):
    """Consecutive rows that have been read."""

    queue: int
    start: int  # in the queue
    split: int
    row: int  # in the split
    piece: Piece


class SplitFailed(Exception):
    """Says which split its cause is about."""

    def __init__(self, split: int, row: int) -> None:
        self.split, self.row = split, row


def rows_of(piece: Piece) -> int:
    return 1 if isinstance(piece, Unreadable) else len(piece[0])


def _sliced(piece: Piece, start: int, stop: int) -> Piece:
    whole = isinstance(piece, Unreadable) or (start == 0 and stop >= len(piece[0]))
    return piece if whole else [values[start:stop] for values in piece]  # type: ignore[union-attr]


class _Stream(NamedTuple):
    part: int
    row: int  # the first of `piece`, or of what `pieces` gives next
    pieces: Iterator[Piece]
    piece: Piece | None


class Queue:
    """Parts of splits, one after another. Without counts it finds their ends by reading."""

    def __init__(self, deal: Deal, number: int, reader: SplitReader, open_split: OpenSplit) -> None:
        own = slice(number, None, deal.queues)
        self._number, self._reader, self._open_split = number, reader, open_split
        self._splits, self._firsts = deal.splits[own].tolist(), deal.firsts[own].tolist()
        self._starts = [0] if deal.lengths is None else [0, *np.cumsum(deal.lengths[own]).tolist()]
        self._seeks = deal.shape.seekable[deal.splits[own]] & (deal.lengths is not None)
        self._stream: _Stream | None = None

    @property
    def total(self) -> int:
        return self._starts[-1] if len(self._starts) > len(self._splits) else UNKNOWN

    def has_reached(self, row: int) -> bool:
        """Whether it is known to have that many rows."""
        stream = self._stream
        return row <= max(self._starts[-1], 0 if stream is None else self._starts[stream.part] + stream.row)

    def _parts(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each part that has some of these rows, and which. `_starts` may grow between two of them."""
        part = bisect_right(self._starts, start) - 1
        while part < min(len(self._splits), len(self._starts)) and self._starts[part] < stop:
            end = self._starts[part + 1] if part + 1 < len(self._starts) else UNKNOWN
            shift, low = self._firsts[part] - self._starts[part], max(start, self._starts[part])
            if low < min(stop, end) or end == UNKNOWN:
                yield part, low + shift, min(stop, end) + shift
            part += 1

    def jobs(self, spans: Sequence[tuple[int, int]], most_rows: int) -> list[Callable[[], list[Held]]]:
        """Calls that read these rising spans of rows. They may run at once."""
        if self.total == UNKNOWN or not self._seeks.any():
            return [lambda: [held for span in spans for held in self.read_on(*span)]]
        jobs: list[Callable[[], list[Held]]] = []
        streamed = []
        for part, low, high in chain.from_iterable(self._parts(*span) for span in spans):
            if self._seeks[part]:
                count = -(-(high - low) // most_rows)
                cuts = [low + (high - low) * number // count for number in range(count + 1)]
                jobs += [partial(self._ranged, part, *each) for each in pairwise(cuts)]
            else:
                streamed.append((part, low, high))
        if streamed:
            jobs.append(lambda: [held for each in streamed for held in self._streamed(*each)])
        return jobs

    def read_on(self, start: int, stop: int) -> list[Held]:
        """Fewer rows than were asked for, if the queue ends. With none asked for, it moves to `stop`."""
        return [held for each in self._parts(start, stop) for held in self._streamed(*each)]

    def _held(self, part: int, row: int, piece: Piece) -> Held:
        start = self._starts[part] + row - self._firsts[part]
        return Held(self._number, start, self._splits[part], row, piece)

    def _ranged(self, part: int, start: int, stop: int) -> list[Held]:
        reader, split, found, row = self._reader, self._splits[part], [], start
        try:
            for piece in reader.read_between(split, start, stop):
                if not isinstance(piece, Unreadable):
                    piece = checked(reader, piece) if is_built_in(reader) else copied(checked(reader, piece))
                found.append(self._held(part, row, piece))
                row += rows_of(piece)
            if row != stop:
                call = f"{type(reader).__name__}.read_between({split}, {start}, {stop})"
                raise Fatal(f"{call} gave {row - start} rows")
        except Exception as error:
            raise SplitFailed(split, row) from error
        return found

    def _streamed(self, part: int, start: int, stop: int) -> list[Held]:
        split, counted, found = self._splits[part], part + 1 < len(self._starts), list[Held]()
        stream, self._stream = self._stream, None  # so an interruption leaves none that is half moved
        if stream is None or stream.part != part or stream.row > start:
            skip = start if counted else 0
            stream = _Stream(part, skip, self._open_split(split, skip), None)
        _, row, pieces, piece = stream
        try:
            while row < stop:
                if piece is None and (piece := next(pieces, None)) is None:
                    if counted:
                        raise Fatal(f"split {split} has {row} rows, and had more when it was read before")
                    self._starts.append(self._starts[part] + row)
                    return found
                rows = rows_of(piece)
                if max(row, start) < min(row + rows, stop):
                    wanted = _sliced(piece, max(0, start - row), stop - row)
                    found.append(self._held(part, max(row, start), wanted))
                row, piece = (
                    min(row + rows, stop),
                    _sliced(piece, stop - row, rows) if row + rows > stop else None,
                )
        except Exception as error:
            raise SplitFailed(split, row) from error
        if not counted or self._held(part, row, []).start < self._starts[part + 1]:
            self._stream = _Stream(part, row, pieces, piece)
        return found


def _joined(columns: list[Values]) -> Values:
    first = columns[0]
    if type(first) is np.ndarray and all(
        type(each) is np.ndarray and (each.dtype, each.shape[1:]) == (first.dtype, first.shape[1:])
        for each in columns
    ):
        return np.concatenate(columns)
    rows: list[Any] = []
    for values in columns:
        if isinstance(values, np.ndarray) and promotion.is_masked(values):
            values = promotion.masked_rows(values)
        is_text = isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "US"
        rows.extend(values.tolist() if is_text else values)  # type: ignore[union-attr]
    return rows


class Window:
    """One rank's rows of the places from `start` to before `stop`. They are numbered from 0, in order."""

    def __init__(self, start: int, stop: int, first: int, wanted: Ints, held: list[Held]) -> None:
        """`first` is the rank's first place, and `wanted` has its rows' addresses."""
        self.start, self.stop, self.first, self.rows = start, stop, first, len(wanted)
        held = sorted((each for each in held if rows_of(each.piece)), key=lambda each: each[:2])
        self.released = 0  # so many rows from the front are no longer here
        self._wanted = wanted
        self._addresses = np.array([_address(each.queue, each.start) for each in held], np.int64)
        self._splits = np.array([each.split for each in held], np.int64)
        self._first_rows = np.array([each.row for each in held], np.int64)
        self._errors = {
            n: each.piece.error for n, each in enumerate(held) if isinstance(each.piece, Unreadable)
        }
        good = [each.piece for each in held if isinstance(each.piece, list)]
        sizes = np.array(
            [rows_of(each.piece) * (n not in self._errors) for n, each in enumerate(held)], np.int64
        )
        self._offsets = np.where(sizes > 0, np.cumsum(sizes) - sizes, -1)
        self._columns = [_joined(list(columns)) for columns in zip(*good)]

    def find(self, numbers: Ints) -> tuple[Ints, Ints, Ints, Exception | None]:
        """The splits, the rows in them, and the indices for `values`, up to the first row that is bad.

        That row ends the first two arrays, and its error comes last.
        """
        addresses = self._wanted[numbers]
        held = self._addresses.searchsorted(addresses, "right") - 1
        within, offsets = addresses - self._addresses[held], self._offsets[held]
        good = int(np.argmax(offsets < 0)) if self._errors and (offsets < 0).any() else len(held)
        error = self._errors[int(held[good])] if good < len(held) else None
        held, rows = held[: good + 1], (self._first_rows[held] + within)[: good + 1]
        return self._splits[held], rows, (offsets + within)[:good], error

    def release(self, count: int) -> None:
        """Let go of the first rows, which makes room for the next window. Arrays of small ones stay."""
        lists = [column for column in self._columns if isinstance(column, list)]
        if lists and count > self.released:
            addresses = self._wanted[self.released : count]
            held = self._addresses.searchsorted(addresses, "right") - 1
            indices = (self._offsets[held] + addresses - self._addresses[held])[self._offsets[held] >= 0]
            for column in lists:
                deque(map(column.__setitem__, indices.tolist(), repeat(None)), 0)
            self.released = count

    def values(self, indices: Ints) -> list[Values]:
        listed = indices.tolist()
        return [
            column[indices] if isinstance(column, np.ndarray) else [column[index] for index in listed]
            for column in self._columns
        ]


def _address(queue: Any, row: Any) -> Any:
    """One number for a row of a queue. Addresses of different queues are far apart."""
    return queue * UNKNOWN + row


def _addresses(runs: Runs, rows: Ints) -> Ints:
    shifts = _address(runs.queues, runs.starts) - (np.cumsum(runs.lengths) - runs.lengths)
    addresses: Ints = np.repeat(shifts, runs.lengths)[rows] + rows
    return addresses


class Loading:
    """A window on its way in, for the rank that takes every `step`-th place, from `first` on."""

    def __init__(
        self, deal: Deal, queues: list[Queue], number: int, start: int, first: int, step: int, threads: bool
    ) -> None:
        """It is the deal's window of this `number`, and begins at the place `start` of the pass."""
        self._deal, self._queues, self._number, self._step, self._threads = (
            deal,
            queues,
            number,
            step,
            threads,
        )
        self.start, self._first = start, first
        self._wanted: Ints | None = None
        if deal.lengths is None:
            self._reached = self._skip_to(number * deal.shape.rows_in(1))
            self._jobs = self._reading_on()
        else:
            self._wanted, self._rows = self._plan()
            self._jobs = Jobs(self._reads(np.sort(self._wanted)), threads)

    def _plan(self) -> tuple[Ints, int]:
        deal, runs = self._deal, self._deal.runs(self._number)
        rows = int(runs.lengths.sum())
        places = np.arange(self._first - self.start, rows, self._step)
        return _addresses(runs, deal.shuffled(self._number, rows, self.start, places)), rows

    def _reads(self, addresses: Ints) -> list[Callable[[], list[Held]]]:
        shape, spans = self._deal.shape, dict[int, list[tuple[int, int]]]()
        breaks = np.flatnonzero(np.diff(addresses) > 1 + _GAP_BYTES // shape.row_bytes) + 1
        for low, high in pairwise([0, *breaks.tolist(), len(addresses)] if len(addresses) else []):
            queue, start = divmod(int(addresses[low]), UNKNOWN)
            spans.setdefault(queue, []).append((start, int(addresses[high - 1]) % UNKNOWN + 1))
        most_rows = shape.rows_in(_REQUEST_SHARE)
        return [job for queue, own in spans.items() for job in self._queues[queue].jobs(own, most_rows)]

    def _note_ends(self) -> None:
        self._deal.totals = np.array([queue.total for queue in self._queues], np.int64)

    def _skip_to(self, rows: int) -> Ints:
        """With no counts, only reading shows where each queue stands after so many rows."""
        while True:
            self._note_ends()
            taken = self._deal.taken(rows)
            pairs = zip(self._queues, taken.tolist())
            jobs = [partial(queue.read_on, row, row) for queue, row in pairs if not queue.has_reached(row)]
            if not jobs:
                return taken
            self._jobs = Jobs(list(jobs), self._threads)
            self._jobs.results()

    def _reading_on(self) -> Jobs[Held]:
        self._note_ends()
        stops = self._deal.taken((self._number + 1) * self._deal.shape.rows_in(1))
        spans = zip(self._queues, self._reached.tolist(), stops.tolist())
        self._reached = stops
        return Jobs([partial(queue.read_on, a, b) for queue, a, b in spans if a < b], self._threads)

    def read_ahead(self, share: float) -> None:
        self._jobs.start(share)

    def abandon(self) -> None:
        self._jobs.abandon()

    def finish(self) -> Window:
        held = self._jobs.results()
        if self._wanted is None:
            # A queue that has ended leaves its share of the window to the others.
            while any(queue.total < row for queue, row in zip(self._queues, self._reached.tolist())):
                self._jobs = self._reading_on()
                held += self._jobs.results()
            self._note_ends()
            self._wanted, self._rows = self._plan()
        return Window(self.start, self.start + self._rows, self._first, self._wanted, held)
