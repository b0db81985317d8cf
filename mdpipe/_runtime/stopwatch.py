"""A worker's own account of a chunk. Seen from outside, CPU time comes in ticks of 10 ms."""

from __future__ import annotations

import os
import resource
import time

_STALE_S = 0.01  # delays between chunks add up, and would be charged to the next one that waits
_MAX_HANDOVER_S = 0.001  # CPU time for a chunk's messages, which keeps the worker busy too


def _cpu_s() -> float:
    """This process's CPU time, and that of the programs that it ran and waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class Stopwatch:
    """A delay is time spent waiting for a core.

    Reading it from the kernel costs a tenth of a hop, so short chunks that kept their core skip that.
    """

    def __init__(self) -> None:
        try:
            self._schedstat: int | None = os.open("/proc/self/schedstat", os.O_RDONLY)
        except OSError:
            self._schedstat = None
        self._kept_core = False
        self._read_s, self._delay_s = self.read()
        self._began_s = self._read_s
        self._cpu_s = _cpu_s()

    def read(self) -> tuple[float, float]:
        """The time, and the total spent waiting for a core."""
        if self._schedstat is not None:
            try:
                return time.monotonic(), int(os.pread(self._schedstat, 96, 0).split()[1]) / 1e9
            except (OSError, ValueError, IndexError):  # user code may close descriptors
                self._schedstat = None
        return time.monotonic(), 0.0

    def start(self) -> None:
        self._began_s = time.monotonic()
        if not self._kept_core or self._began_s > self._read_s + _STALE_S:
            self._read_s, self._delay_s = self.read()

    def leave_out(self, since: tuple[float, float]) -> None:
        """The time from then to now was the supervisor's, not the op's."""
        (then_s, delay_then_s), (now_s, delay_now_s) = since, self.read()
        self._began_s += now_s - then_s
        self._delay_s += delay_now_s - delay_then_s

    def stop(self) -> tuple[float, float, float | None]:
        """The chunk's busy time, CPU time and delay. CPU time counts from the last chunk's end."""
        wall_s, before_s, self._cpu_s = time.monotonic() - self._began_s, self._cpu_s, _cpu_s()
        cpu_s = self._cpu_s - before_s
        self._kept_core = wall_s <= cpu_s
        delay_s = 0.0 if self._kept_core else min(wall_s - cpu_s, self.read()[1] - self._delay_s)
        busy_s = max(wall_s, min(cpu_s, wall_s + _MAX_HANDOVER_S))
        return busy_s, cpu_s, None if self._schedstat is None else delay_s
