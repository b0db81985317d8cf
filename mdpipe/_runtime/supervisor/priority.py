"""When workers give way to the trainer.

Niceness leaves the trainer its core while the job fills the machine. Beside other programs it would only cut
the workers' share to a third, and a process cannot take it back. So workers start without it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from mdpipe._metrics.window import Window

NICENESS = 5  # on Linux, a third of the weight of the trainer and the supervisor
_FULL = 0.85  # of the cores
_HOST_CORES = 0.2  # a trainer and a supervisor that need less get it anyway, since workers do not preempt
_FOR_S = 1.0


class Priority:
    def __init__(self) -> None:
        self._full_s = 0.0

    def observe(self, window: Window, cores: float, pids: Iterable[int]) -> None:
        host_s = window.trainer_cpu_s + window.supervisor_cpu_s
        used_s = host_s + sum(op.cpu_s for op in window.ops if not op.remote)
        is_full = used_s > _FULL * cores * window.duration_s and host_s > _HOST_CORES * window.duration_s
        self._full_s = max(0.0, self._full_s + window.duration_s * (1 if is_full else -1))
        if self._full_s >= _FOR_S:
            self._full_s, wanted = 0.0, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS
            for pid in pids:
                with contextlib.suppress(OSError):  # it has ended, or a sandbox forbids it
                    os.setpriority(os.PRIO_PROCESS, pid, max(wanted, os.getpriority(os.PRIO_PROCESS, pid)))
