"""How the kernel shares the cores among all that computes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from mdpipe._runtime.supervisor.priority import NICENESS

WEIGHTS = {0: 1024, 5: 335}  # by niceness: sched_prio_to_weight in Linux


@dataclass
class Tasks:
    """Those of one weight that want a core."""

    due: list[tuple[float, int, Callable[[], None]]] = field(default_factory=list)  # a heap, by progress
    progress_s: float = 0.0  # the CPU time given so far to a task that always computes


def speeds(cores: float, hosts: int, workers: int) -> tuple[float, float]:
    """The share of a core that the trainer or the supervisor gets, and that a worker gets."""
    if hosts + workers <= cores:
        return 1.0, 1.0
    host = min(1.0, cores / (hosts + workers * WEIGHTS[NICENESS] / WEIGHTS[0]))
    return host, (cores - hosts * host) / workers if workers else 1.0
