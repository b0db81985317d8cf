"""A worker's own account of a chunk. Seen from outside, CPU time comes in ticks of 10 ms."""

from __future__ import annotations

import os
import resource
import time
from typing import NamedTuple

_MAX_HANDOVER_S = 0.001


class Reading(NamedTuple):
    wall_s: float
    cpu_s: float  # with that of the programs that it ran and waited for
    delay_s: float  # spent waiting for a core


class Stopwatch:
    def __init__(self) -> None:
        try:
            self._schedstat: int | None = os.open("/proc/self/schedstat", os.O_RDONLY)
        except OSError:
            self._schedstat = None
        self._began = self._ended = self.read()

    def read(self) -> Reading:
        children, delay_s = resource.getrusage(resource.RUSAGE_CHILDREN), 0.0
        cpu_s = time.process_time() + children.ru_utime + children.ru_stime
        if self._schedstat is not None:
            try:
                delay_s = int(os.pread(self._schedstat, 96, 0).split()[1]) / 1e9
            except (OSError, ValueError, IndexError):  # user code may close descriptors
                self._schedstat = None
        return Reading(time.monotonic(), cpu_s, delay_s)

    def start(self) -> None:
        self._began = self.read()

    def leave_out(self, since: Reading) -> None:
        """The time from then to now was the supervisor's, not the op's."""
        now, (wall_s, cpu_s, delay_s) = self.read(), self._began
        self._began = Reading(
            wall_s + now.wall_s - since.wall_s, cpu_s, delay_s + now.delay_s - since.delay_s
        )

    def stop(self) -> tuple[float, float, float | None]:
        """The chunk's busy time, CPU time and delay. Its messages count, from the last chunk's end."""
        began, last, now = self._began, self._ended, self.read()
        self._ended = now
        busy_s = now.wall_s - began.wall_s + min(_MAX_HANDOVER_S, began.cpu_s - last.cpu_s)
        return (
            busy_s,
            now.cpu_s - last.cpu_s,
            None if self._schedstat is None else now.delay_s - began.delay_s,
        )
