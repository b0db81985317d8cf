"""Dividing a process's one budget among its live pipelines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mdpipe._metrics.window import Budget


@dataclass(frozen=True)
class Demand:
    """What a pipeline could use, or holds while it is idle, and the least that it can run on."""

    idle: bool = False
    cores: float = float("inf")
    memory_bytes: int = 0
    processes: int = 0
    least_bytes: int = 0
    least_processes: int = 0


def share(total: Budget, demands: Sequence[Demand]) -> list[Budget]:
    """Each pipeline's budget.

    Running pipelines are served first. An idle one uses no cores, and keeps its workers and memory only
    for as long as no running one wants them.
    """
    idle = [demand.idle for demand in demands]
    if all(idle):
        idle = [False] * len(demands)
    cores = _divide(total.cores, [(0.0, 0.0 if out else d.cores) for d, out in zip(demands, idle)], idle)
    # Spare memory goes to idle pipelines too, so that one which wakes can prefetch at once.
    claims = [(d.least_bytes, d.memory_bytes) for d in demands]
    memory = _divide(total.memory_bytes, claims, idle, spare_to_all=True)
    processes = _divide(total.processes, [(d.least_processes, d.processes) for d in demands], idle)
    return [
        replace(total, cores=cores[i], memory_bytes=int(memory[i]), processes=int(processes[i] + 1e-9))
        for i in range(len(demands))
    ]


def _divide(
    total: float, claims: Sequence[tuple[float, float]], idle: Sequence[bool], spare_to_all: bool = False
) -> list[float]:
    """Everyone's least; then the wants of the running, then of the idle; then what is over."""
    scale = min(1.0, total / (sum(least for least, _ in claims) or 1))
    shares = [least * scale for least, _ in claims]
    left = max(0.0, total - sum(shares))
    running = [i for i, out in enumerate(idle) if not out]
    for group in (running, [i for i, out in enumerate(idle) if out]):
        for served, i in enumerate(sorted(group, key=lambda i: claims[i][1] - shares[i])):
            given = max(0.0, min(claims[i][1] - shares[i], left / (len(group) - served)))
            shares[i] += given
            left -= given
    heirs = range(len(claims)) if spare_to_all else running
    for i in heirs:
        shares[i] += left / len(heirs)
    return shares
