"""The space of the tuner's cache of decoded images, which lies past the slots in the pipeline's segment.

The tuner says how much it wants, and the memory guard how much there is. Each task of an op that decodes gets
a range of its own to write into. `_kernels/image_cache.py` has the layout, and the workers' side.
"""

from __future__ import annotations

import os
from bisect import insort
from dataclasses import dataclass
from typing import NamedTuple

from mdpipe._plan.settings import Settings
from mdpipe._runtime.supervisor.pool import Pool, Worker
from mdpipe._schedule.task import CacheGrant, DecodeTotals
from mdpipe._shm import segment
from mdpipe._tune.caching import Wish

_FIRST_PASS_SHARE = 0.04  # of an op's CPU time may go to storing, while no image can come back yet
_FILL = 0.95  # of the room, so that it need not shrink whenever a ring grows a little
_FREED_AT_ONCE = 128 << 20  # takes about 25 ms, in which no task is given out
_RANGE_TASKS = 4


class _Range(NamedTuple):
    start: int
    size: int


@dataclass
class _Writer:
    """One pool."""

    task_bytes: int = 0  # the most that a task has decoded lately
    store_s: float = 0.0


def is_allowed(settings: Settings) -> bool:
    """Not where the segment is a file on disk, nor unasked where the user did not turn AutoTune on."""
    asked = not settings.autotune_implied if settings.autotune_cache is None else settings.autotune_cache > 0
    return asked and segment.HAS_MEMFD and not settings.portable


class ImageCache:
    def __init__(self, fd: int, settings: Settings) -> None:
        self.allowed = is_allowed(settings)
        self.nbytes = 0
        self.room_bytes = 0  # the most that it may fill now
        self._fd = fd
        self._most_bytes = settings.autotune_cache or 2**62
        self._wish = Wish()
        self._buckets = self._end = 0
        self._filled: list[_Range] = []  # in order
        self._spare: list[_Range] = []
        self._writers: dict[Pool, _Writer] = {}
        self._grants: dict[Worker, tuple[_Range, int]] = {}  # with the bytes that the task may write
        self._late: set[Worker] = set()  # their tasks began before the last cut, and may write beyond it

    @property
    def has_use(self) -> bool:
        return self.allowed and bool(self._writers)

    def follow(self, wish: Wish) -> None:
        self._wish = wish
        if wish.nbytes < self.nbytes:
            self._cut(max(wish.nbytes, self.nbytes - _FREED_AT_ONCE))

    def fit(self, spare_bytes: int) -> None:
        """Take this much more at most or, if it is negative, give that back."""
        room = max(0, self.nbytes + spare_bytes)
        self.room_bytes = min(self._most_bytes, int(room * _FILL))
        if room < self.nbytes:
            self._cut(self.room_bytes)

    def close(self) -> None:
        self.allowed = False
        self._cut(0)

    def grant(self, worker: Worker) -> CacheGrant | None:
        """For the task that the worker is about to get."""
        writer = self._writers.get(worker.pool)
        if writer is None or not (self._buckets or self._open()):
            return None
        room, space = self._room_for(worker.pool, writer), _Range(0, 0)
        if room:
            space = self._spare.pop() if self._spare else space
            if space.size < room:
                space = _Range(self._end, _RANGE_TASKS * writer.task_bytes)
                self._end += space.size
        self._grants[worker] = space, room
        return CacheGrant(self._buckets, self._end, space.start, room)

    def settle(self, worker: Worker, totals: DecodeTotals | None) -> None:
        """A task has ended. Without `totals`, it may have written all that it was allowed to."""
        if totals is not None and totals.decoded:
            writer = self._writers.setdefault(worker.pool, _Writer())
            writer.task_bytes = max(writer.task_bytes * 9 // 10, totals.decoded_bytes * 3 // 2)
            writer.store_s += totals.store_s
        if worker not in self._grants:
            return
        space, room = self._grants.pop(worker)
        if room and not (worker in self._late and space.start >= self._end):
            used = room if totals is None else totals.stored_bytes
            if used:
                insort(self._filled, _Range(space.start, used))
                self.nbytes += used
            if worker not in self._late:
                self._spare.append(_Range(space.start + used, space.size - used))
        if worker in self._late:
            self._late.remove(worker)
            self._truncate()

    def _open(self) -> bool:
        wish = self._wish
        buckets = max(1, wish.images // 2)  # a quarter full
        table_bytes = buckets * segment.BUCKET_BYTES
        if not self.allowed or self._late or min(wish.nbytes, self.room_bytes) <= table_bytes:
            return False
        try:
            os.ftruncate(self._fd, segment.CACHE_OFFSET + table_bytes)
        except OSError:  # `ulimit -f` limits this file too
            self.allowed = False
            return False
        self._buckets, self._end, self.nbytes = buckets, table_bytes, table_bytes
        self._filled = [_Range(0, table_bytes)]
        return True

    def _room_for(self, pool: Pool, writer: _Writer) -> int:
        passes = pool.passes
        if self._late or not self._wish.grows or not passes.more_to_come:
            return 0
        if passes.begun == 1 and writer.store_s > _FIRST_PASS_SHARE * pool.counters.cpu_s:
            return 0
        promised = sum([room for _, room in self._grants.values()])
        free = min(self._wish.nbytes, self.room_bytes) - self.nbytes - promised
        return max(0, min(writer.task_bytes, free))

    def _cut(self, most_bytes: int) -> None:
        """The images that were stored last go."""
        if self.nbytes <= most_bytes:
            return
        while self.nbytes > most_bytes:
            self._end, size = self._filled.pop()
            self.nbytes -= size
        self._buckets *= bool(self._filled)
        self._spare, self._late = [], set(self._grants)
        self._truncate()

    def _truncate(self) -> None:
        os.ftruncate(self._fd, segment.CACHE_OFFSET + self._end)
