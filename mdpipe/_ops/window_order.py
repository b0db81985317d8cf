"""The shuffled order of a source in splits, as arithmetic on a key and the shape of the data.

The splits are shuffled, and dealt into *queues*, which are read side by side, each front to back. A *window*
takes the next rows of every queue. Laid end to end, they are cut into a power of two of *lanes*. Each lane
is shuffled, and the order takes a row from each lane in turn. The turns go by reversed bits, so every Nth
place, which is a rank's share, lies in one Nth of the window if N is a power of two.

Saved states depend on every number and every draw here.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdpipe._seeding.draws import combine, keyed

Ints = NDArray[np.int64]

UNKNOWN = 2**48  # the rows of a queue whose end has not been seen

_QUEUES = 128
_LEAST_QUEUES = 8
_LANES = 1024
_LEAST_LANES = 8
_LANE_ROWS = 8
_ROW_OVERHEAD_BYTES = 32
_INDEX_BITS = 22  # of a row's number in its window
_WEIGHT_BITS = 10
_MOST_PARTS = 8192


@dataclass(frozen=True)
class Shape:
    """All that the order takes from the data, apart from the counts. The arrays have an entry a split."""

    files: Ints  # rising
    sizes: Ints
    seekable: NDArray[np.bool_]
    row_bytes: int
    open_bytes: int
    window_bytes: int

    def rows_in(self, share: int) -> int:
        """The rows in one `share`-th of a window."""
        whole = min(self.window_bytes // (self.row_bytes + _ROW_OVERHEAD_BYTES), 2 ** (_INDEX_BITS - 1))
        return max(1, whole // share)

    @property
    def queues(self) -> int:
        """Open splits may take two windows' memory, or eight if there would be too few to mix."""
        fit = 2 * self.window_bytes // max(1, self.open_bytes)
        return max(
            1, min(_QUEUES, max(fit, min(_LEAST_QUEUES, 8 * self.window_bytes // max(1, self.open_bytes))))
        )

    def is_large(self) -> NDArray[np.bool_]:
        """The splits that are worth cutting into parts, once their rows are counted."""
        least = max(self.window_bytes // 16, 2 * int(self.sizes.sum()) // _MOST_PARTS)
        return self.seekable & (self.sizes > least)


class Runs(NamedTuple):
    """A window: runs of consecutive rows of the queues, in the order in which they are laid end to end."""

    queues: Ints
    starts: Ints
    lengths: Ints


def _numbered(counts: Ints) -> tuple[Ints, Ints]:
    """For groups of these sizes: each member's group, and its number in that."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]


def _cut(lengths: Ints, parts: Ints) -> tuple[Ints, Ints, Ints]:
    """Cut each length into equal parts: each part's owner, start and length."""
    owners, numbers = _numbered(parts)
    starts, stops = (lengths[owners] * (numbers + more) // parts[owners] for more in (0, 1))
    return owners, starts, stops - starts


def _spread(groups: Ints, key: int) -> Ints:
    """A random order in which the members of each group, which are neighbours, lie evenly far apart."""
    counts = np.bincount(groups - groups[0]) if len(groups) else groups
    owners, numbers = _numbered(counts)
    members = np.arange(len(groups))
    shuffled = np.lexsort((keyed(key, members), owners))
    jitter = (keyed(combine(key), members) >> np.uint64(11)) * 2.0**-53
    return shuffled[np.argsort((numbers + jitter) / counts[owners], kind="stable")]


class Deal:
    """Some splits in their queues. Queue q has the parts q, q + `queues`, and so on, of one shuffled list."""

    def __init__(self, shape: Shape, splits: Ints, key: int, counts: Ints | None, cuts: bool) -> None:
        """A part is a whole split, unless it `cuts` the large ones, which takes the `counts`."""
        self.shape, self._key = shape, key
        sizes, parts = np.maximum(shape.sizes[splits], 1), np.ones(len(splits), np.int64)
        if cuts:
            part_bytes = max(1, shape.window_bytes // 32, int(sizes.sum()) // _MOST_PARTS)
            parts = np.where(shape.is_large()[splits], np.maximum(sizes // part_bytes, 1), 1)
        owners, firsts, lengths = _cut(np.zeros_like(parts) if counts is None else counts[splits], parts)
        order = _spread(shape.files[splits][owners], combine(key, 0))
        self.splits, self.firsts = splits[owners][order], firsts[order]
        self.lengths = None if counts is None else lengths[order]
        self.queues = min(shape.queues, len(order))
        self.totals = np.full(self.queues, UNKNOWN) if self.lengths is None else self._sums(self.lengths)
        # Queues are read at rates that follow their sizes, so that all end at about the same time.
        weights = self._sums(np.maximum(sizes // parts, 1)[owners][order])
        self._weights = np.maximum(1, (weights << _WEIGHT_BITS) // weights.max(initial=1))
        self._seekable = bool(shape.seekable[splits].all())

    def _sums(self, values: Ints) -> Ints:
        return np.array([values[queue :: self.queues].sum() for queue in range(self.queues)], np.int64)

    def taken(self, rows: int) -> Ints:
        """How many of the first `rows` rows each queue gives.

        Where `totals` are unknown, the answer is right if every queue proves to have that many.
        """

        def at(time: int) -> Ints:
            given: Ints = np.minimum(self.totals, (time * self._weights) >> _WEIGHT_BITS)
            return given

        if self.totals.sum() <= rows:
            return self.totals.copy()
        low, high = 0, (rows + 1) << _WEIGHT_BITS
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if at(middle).sum() <= rows else (low, middle)
        before = at(low)
        next_up = at(high) - before
        taken: Ints = before + next_up * (np.cumsum(next_up) <= rows - before.sum())
        return taken

    def runs(self, window: int) -> Runs:
        """Queues that cannot seek keep their places, so that a rank goes on with the same ones."""
        rows = self.shape.rows_in(1)
        starts = self.taken(window * rows)
        lengths = self.taken((window + 1) * rows) - starts
        parts = np.maximum(lengths // self.shape.rows_in(_QUEUES) * self._seekable, lengths > 0)
        queues, offsets, lengths = _cut(lengths, parts)
        order = _spread(queues, combine(self._key, 1, window)) if self._seekable else slice(None)
        return Runs(queues[order], (starts[queues] + offsets)[order], lengths[order])

    def _lanes(self, window: int, rows: int) -> int:
        shape = self.shape
        if not window and rows < shape.rows_in(32):
            return 1  # so little data is shuffled as a whole, and every rank reads it all
        most = min(_LANES, rows // max(_LANE_ROWS, shape.rows_in(2 * _LANES)))
        return 1 << (max(_LEAST_LANES, most).bit_length() - 1)

    def _lane_of_turn(self, lanes: int) -> Ints:
        """Bit reversal, with the two halves of every part swapped at random."""
        lane = np.zeros(1, np.int64)
        while len(lane) < lanes:
            swaps = keyed(combine(self._key, 2, len(lane)), np.arange(len(lane))) >> np.uint64(63)
            lane = 2 * lane + swaps.astype(np.int64)
            lane = np.concatenate([lane, lane ^ 1])
        return lane

    def shuffled(self, window: int, rows: int, start: int, places: Ints) -> Ints:
        """Which rows of a window's runs stand at these of its places. It begins at `start` in the pass."""
        lanes = self._lanes(window, rows)
        lane_at = self._lane_of_turn(lanes)[(start + np.arange(lanes)) % lanes]
        sizes = np.empty(lanes, np.int64)
        sizes[lane_at] = rows // lanes + (np.arange(lanes) < rows % lanes)
        wanted = lane_at[places & (lanes - 1)]
        held = sizes * (np.bincount(wanted, minlength=lanes) > 0)
        lane, numbers = _numbered(held)
        numbers += (np.cumsum(sizes) - sizes)[lane]
        # One sort shuffles every lane: the lane is in the top bits, then a draw, then the row.
        draws = keyed(combine(self._key, 3, window), numbers) >> np.uint64(33)
        packed = np.sort((lane << 31 | draws.astype(np.int64)) << _INDEX_BITS | numbers)
        found: Ints = packed[(np.cumsum(held) - held)[wanted] + places // lanes] & (2**_INDEX_BITS - 1)
        return found
