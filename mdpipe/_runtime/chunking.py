"""How much work goes into one task. It follows the measured cost of a row, and never affects values."""

from __future__ import annotations

from mdpipe._plan.stages import Stage
from mdpipe._tune.gauges import pool_chunk_s

_TARGET_S = 0.004
_REMOTE_TARGET_S = 0.04  # a call through Ray costs about a millisecond
_TARGET_BYTES = 8 << 20
_MAX_UNITS = 4096
_WHOLE_BATCH_S = 0.1  # up to this, a batch of large rows is one chunk, which saves copying them together
_LARGE_ROW_BYTES = 32 << 10
_MEMORY = 0.75  # how much of the past each chunk keeps
_HEADERS_BYTES = 4096


class Chunker:
    def __init__(self, stage: Stage) -> None:
        self.slot_bytes = 0  # to give with a task; a worker that needs more asks
        self._stage = stage
        self._busy_s = self._units = self._bytes = 0.0
        self._written = 0.0  # a unit's bytes in the op's own ring, at a recent peak

    def observe(
        self, units: int, busy_s: float, nbytes: int, written: int, workers: int, ceiling_bytes: int
    ) -> None:
        if not units:
            return
        stage, align = self._stage, self._stage.node.align
        self._busy_s = self._busy_s * _MEMORY + busy_s
        self._units = self._units * _MEMORY + units
        self._bytes = self._bytes * _MEMORY + nbytes
        cost_s = self._busy_s / self._units + 1e-9
        unit_bytes = max(self._bytes / self._units, nbytes / units, 1)
        target_s = max(_REMOTE_TARGET_S if stage.node.remote else _TARGET_S, pool_chunk_s(workers))
        ideal = min(target_s / cost_s, min(_TARGET_BYTES, ceiling_bytes) / unit_bytes, _MAX_UNITS)
        large = written >= _LARGE_ROW_BYTES * units and align * unit_bytes <= ceiling_bytes
        if large and align * cost_s <= _WHOLE_BATCH_S:
            ideal = max(ideal, align)
        size = stage.chunk_units
        if not size * 0.7 <= ideal < size * 2 or size < align <= ideal:  # steady sizes keep slots reusable
            ideal = max(1, min(ideal, max(size * 16, align)))
            base = align if ideal >= align else 1
            size = stage.chunk_units = base << (int(ideal / base).bit_length() - 1)
        stage.max_bytes = int(min(ceiling_bytes, max(4 * _TARGET_BYTES, 2 * size * unit_bytes)))
        stage.max_s = max(0.05, 4 * size * cost_s)
        stage.max_window_bytes = int(max(2 * stage.max_bytes, 2 * workers * size * unit_bytes))
        self._written = max(self._written * 0.9, max(written - _HEADERS_BYTES, written // 4) / units)
        wanted = int(self._written * size) + 2 * _HEADERS_BYTES if written else 0
        self.slot_bytes = wanted if wanted <= 2 * stage.max_bytes else 0
