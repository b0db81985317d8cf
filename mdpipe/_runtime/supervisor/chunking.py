"""How much work goes into one task. It follows the measured cost of a row, and never affects values."""

from __future__ import annotations

import math

from mdpipe._schedule.stage import Stage
from mdpipe._schedule.task import TaskResult
from mdpipe._tune.gauges import CHUNK_BYTES, pool_chunk_s

CHUNK_S = 0.016  # a hop costs up to half a millisecond of CPU when its code is out of cache
_FLAT_OUT_CHUNK_S = 0.064  # for a pool that fills the machine, where every hop is taken from its rows
_FLAT_OUT = 0.7  # of the cores
_REMOTE_CHUNK_S = 0.04  # a call to another machine costs about a millisecond
_MAX_CHUNK_BYTES = 256 << 20
_MAX_UNITS = 16384
_ROUNDS = 11  # of overlapped calls in a task, since they drain at its end: about 8, once rounded down
_SLOW_ROUNDS, _ROUNDS_S = 5, 1.0  # fewer, where those would take longer than this
_SUPPLY_S = 0.04  # a cheap op's chunk lasts its consumer about this long: more would only hold memory
_PAUSE_S = 0.25  # a longer gap between chunks says nothing about the rate
_WHOLE_BATCH_S = 0.1  # up to this, a batch of large rows is one chunk, which saves copying them together
_LARGE_ROW_BYTES = 32 << 10
_MEMORY = 0.8  # how much of the past each chunk keeps
_HEADERS_BYTES = 4096
_SETTLING_CHUNKS, _REVIEW_EVERY = 32, 4  # after the first, sizes are reviewed this seldom, or on a surprise


def chunk_ceiling(allowed_bytes: int, pools: int) -> int:
    """The bytes of the largest chunk, so that every pool can have a few."""
    return max(1, min(_MAX_CHUNK_BYTES, allowed_bytes // (4 * pools)))


class Chunker:
    def __init__(self, stage: Stage) -> None:
        self.slot_bytes = 0  # to give with a task; a worker that needs more asks
        self.ceiling_bytes = 0
        self.cores = math.inf
        self._stage = stage
        self._work_s = self._cpu_s = self._elapsed_s = self._units = self._bytes = 0.0  # fading totals
        self._last = 0.0
        self._written = 0.0  # a chunk's bytes in the op's own ring, at a recent peak
        self._chunks = 0
        self._call_s = 0.0

    def follow_concurrency(self) -> None:
        """More rows in flight need a longer chunk at once, not after the next few."""
        stage = self._stage
        self._chunks = min(self._chunks, _SETTLING_CHUNKS - _REVIEW_EVERY)
        if not stage.settings.chunk_units and self._units:
            affordable = min(CHUNK_BYTES, self.ceiling_bytes) / max(self._bytes / self._units, 1)
            wanted = min(self._rounds_units(), affordable, _MAX_UNITS)
            stage.chunk_units = max(stage.chunk_units, self._rounded(wanted))

    def _rounds_units(self) -> float:
        stage = self._stage
        if stage.concurrency == 1:
            return 0.0
        rounds = max(_SLOW_ROUNDS, min(_ROUNDS, _ROUNDS_S / (self._call_s + 1e-9)))
        return rounds * stage.concurrency / stage.node.calls.per_unit

    def _rounded(self, units: float) -> int:
        """Down to a power of two, of batches if it is that many."""
        base = self._stage.node.align if units >= self._stage.node.align else 1
        return base << (int(max(1, units) / base).bit_length() - 1)

    def observe(self, result: TaskResult, units: int, nbytes: int, workers: int, now: float) -> None:
        if not units:
            return
        stage, written = self._stage, result.written_bytes
        # A wait for a core is no cost of the row: on a crowded machine, smaller chunks would only add work.
        work_s = max(result.cpu_s, result.busy_s - (result.delay_s or 0.0))
        self._work_s = self._work_s * _MEMORY + work_s
        self._cpu_s = self._cpu_s * _MEMORY + result.cpu_s
        self._elapsed_s = self._elapsed_s * _MEMORY + min(now - self._last, _PAUSE_S) * bool(self._last)
        self._units = self._units * _MEMORY + units
        self._bytes = self._bytes * _MEMORY + nbytes
        self._last = now
        if result.calls is not None and result.calls.calls:
            self._call_s = result.calls.in_flight_s / result.calls.calls
        self._chunks += 1
        if self._chunks > _SETTLING_CHUNKS and self._chunks % _REVIEW_EVERY:
            usual = work_s < 2 * units * self._work_s / self._units
            if usual and written <= self.slot_bytes and nbytes <= stage.max_bytes // 2:
                return
        before, cost_s = stage.chunk_units, self._work_s / self._units + 1e-9
        unit_bytes = max(self._bytes / self._units, nbytes / units, 1)
        size = stage.chunk_units = stage.settings.chunk_units or self._size(
            cost_s, unit_bytes, written >= _LARGE_ROW_BYTES * units, workers
        )
        stage.max_bytes = int(min(self.ceiling_bytes, max(2 * CHUNK_BYTES, 2 * size * unit_bytes)))
        stage.max_s = max(0.2, 8 * size * cost_s)
        # Behind a straggler, each other worker can finish about two chunks; and many more, if they are small.
        least = 2 * stage.max_bytes if size * unit_bytes < CHUNK_BYTES else 0
        stage.max_window_bytes = int(max(least, 1.9 * (workers - 1) * size * unit_bytes))
        self._written = max(self._written * 0.8, written) * size / max(before, units)
        wanted = int(self._written) + _HEADERS_BYTES if written else 0
        self.slot_bytes = wanted if wanted <= 2 * stage.max_bytes else 0

    def _size(self, cost_s: float, unit_bytes: float, large: bool, workers: int) -> int:
        size, align = self._stage.chunk_units, self._stage.node.align
        cores_used = min(workers, self._cpu_s / (self._elapsed_s + 1e-9))
        flat_out = self._chunks > _SETTLING_CHUNKS and cores_used > _FLAT_OUT * self.cores
        least_s = _REMOTE_CHUNK_S if self._stage.node.remote else _FLAT_OUT_CHUNK_S if flat_out else CHUNK_S
        by_time = max(least_s, pool_chunk_s(workers)) / cost_s
        supply_s = max(_SUPPLY_S, 2 * pool_chunk_s(workers))
        by_rate = max(align, supply_s * self._units / (self._elapsed_s + 1e-9))
        ideal = min(
            max(min(by_time, by_rate), self._rounds_units()),
            min(CHUNK_BYTES, self.ceiling_bytes) / unit_bytes,
            _MAX_UNITS,
        )
        if large and align * unit_bytes <= self.ceiling_bytes and align * cost_s <= _WHOLE_BATCH_S:
            ideal = max(ideal, align)
        if size * 0.6 <= ideal < size * 2 and not size < align <= ideal:
            return size  # steady sizes keep slots reusable
        return self._rounded(min(ideal, max(size * 16, align)))
