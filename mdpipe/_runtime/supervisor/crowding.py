"""Making room for a pipeline with more pools than its budget has processes, such as a mix of 100 sources."""

from __future__ import annotations

import math

from mdpipe._metrics.window import Budget
from mdpipe._runtime.supervisor.pool import Pool

_WORKER_BYTES = 8 << 20  # of one that has done little
_SHARED_PROCESS_BYTES = 64 << 20
_LEAST_POOLS = 8


def share_processes(pools: list[Pool], budget: Budget, default_workers: int) -> int:
    """If need be, put the first worker of each branch's pools into a few shared processes, and say how many.

    Those pools start with that worker alone, unless the user sized them. Further workers are processes of
    their own, so the tuner can still grow a branch that proves heavy.
    """
    workers = sum(pool.size for pool in pools if not pool.node.remote)
    light = [pool for pool in pools if pool.node.may_share and not pool.node.remote]
    fits = workers <= budget.processes and workers * _WORKER_BYTES <= budget.memory_bytes // 2
    if fits or len(light) < _LEAST_POOLS:
        return 0
    count = max(
        1, min(math.ceil(budget.cores), budget.memory_bytes // _SHARED_PROCESS_BYTES, len(light) // 2)
    )
    for at, pool in enumerate(light):
        pool.shared_process = at * count // len(light)
        if pool.size == default_workers:
            pool.size = pool.node.pool.min_workers
    return count
