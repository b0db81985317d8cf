"""Turning the supervisor's running totals into windows for the tuner."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from mdpipe._metrics.window import OpWindow, Window
from mdpipe._plan.graph import POOLED, Node
from mdpipe._runtime.pool import Counters, Pool, Worker
from mdpipe._transport import segment

_VISITS_PER_S = 40  # to processes, in turn: a visit costs about 0.1 ms
_VISIT_EVERY_S = 0.5


@dataclass
class _Visited:
    process: psutil.Process
    when: float = 0.0
    delay_s: float | None = None
    busy_s: float = 0.0


@dataclass
class _PoolRecord:
    counters: Counters = field(default_factory=Counters)
    rows_taken: int = 0
    worker_bytes: int = 0
    delay_share: float | None = None  # run-queue delay for each second of CPU


def _schedstat(pid: int) -> tuple[float, float] | None:
    """Seconds on a core, and waiting for one."""
    try:
        with open(f"/proc/{pid}/schedstat") as file:
            running, waiting, _ = file.read().split()
    except (OSError, ValueError):
        return None
    return int(running) / 1e9, int(waiting) / 1e9


class Sampler:
    def __init__(self, root: Node, pools: list[Pool], segment_fd: int, trainer_pid: int) -> None:
        self.device = 0  # results that wait for the trainer
        self._pools = pools
        self._last_stages = [
            pools[node.stage].stage for node in ([root] if root.kind in POOLED else root.feeders())
        ]
        self._segment_fd = segment_fd
        self._trainer = psutil.Process(trainer_pid)
        self._records = [_PoolRecord() for _ in pools]
        self._visited: dict[Worker, _Visited] = {}
        self._turns: deque[Worker] = deque()
        self._born = self._opened = self._advanced = time.monotonic()
        self._device_s = self._empty_s = 0.0
        self._totals = self._read_totals(self._born)

    def advance(self, now: float) -> None:
        """Call before anything changes: occupancy is weighted by time."""
        elapsed, self._advanced = now - self._advanced, now
        for pool in self._pools:
            pool.counters.ready_s += pool.stage.ready * elapsed
        self._device_s += self.device * elapsed
        if not self.device:
            self._empty_s += elapsed

    def trainer(self, now: float) -> tuple[int, float, bool]:
        """Its steps, its seconds of waiting, and whether it waits now."""
        waited_ns, since_ns, steps = segment.read_seat(self._segment_fd, segment.TRAINER_SEAT)
        return steps, waited_ns / 1e9 + (max(0.0, now - since_ns / 1e9) if since_ns else 0.0), bool(since_ns)

    def _read_totals(self, now: float) -> tuple[int, float, float, float]:
        try:
            cpu_s = sum(self._trainer.cpu_times()[:2])
        except psutil.Error:
            cpu_s = 0.0
        return *self.trainer(now)[:2], cpu_s, time.process_time()

    def close_window(self, now: float, epoch: int, epoch_end: bool) -> Window:
        self.advance(now)
        duration_s = max(now - self._opened, 1e-9)
        self._visit(now, duration_s)
        totals, before = self._read_totals(now), self._totals
        window = Window(
            start_s=self._opened - self._born,
            duration_s=duration_s,
            ops=tuple(self._op_window(*pair, duration_s) for pair in zip(self._pools, self._records)),
            epoch=epoch,
            epoch_end=epoch_end,
            steps=totals[0] - before[0],
            trainer_wait_s=min(duration_s, max(0.0, totals[1] - before[1])),
            trainer_cpu_s=max(0.0, totals[2] - before[2]),
            supervisor_cpu_s=totals[3] - before[3],
            device_size=self._device_s / duration_s,
            device_capacity=self._last_stages[-1].depth,
            device_empty_s=self._empty_s,
        )
        self._totals, self._opened, self._device_s, self._empty_s = totals, now, 0.0, 0.0
        return window

    def _op_window(self, pool: Pool, record: _PoolRecord, duration_s: float) -> OpWindow:
        node, stage = pool.node, pool.stage
        before = vars(record.counters)
        change: dict[str, Any] = {name: value - before[name] for name, value in vars(pool.counters).items()}
        rows_taken = stage.rows_taken - record.rows_taken
        record.counters, record.rows_taken = replace(pool.counters), stage.rows_taken
        off_core_s = max(0.0, change["busy_s"] - change["cpu_s"])
        delay_s = (
            None if record.delay_share is None else min(off_core_s, record.delay_share * change["cpu_s"])
        )
        return OpWindow(
            name=node.name,
            inputs=tuple(feeder.name for feeder in node.feeders()),
            workers=pool.size,
            depth=stage.depth,
            min_workers=node.min_workers,
            max_workers=node.max_workers,
            sequential=node.sequential,
            rows_per_step=node.rows_per_step,
            rows_taken=rows_taken,
            run_delay_s=delay_s,
            occupancy=change.pop("ready_s") / duration_s,
            slot_bytes=pool.chunker.slot_bytes,
            ring_bytes=pool.ring.nbytes,
            worker_bytes=record.worker_bytes,
            starting=max(0, pool.size - sum(worker.ready for worker in pool.workers)),
            **change,
        )

    def _visit(self, now: float, duration_s: float) -> None:
        if not self._turns:
            self._turns.extend(worker for pool in self._pools for worker in pool.workers if worker.chunks)
            self._visited = {
                worker: self._visited[worker] for worker in self._turns if worker in self._visited
            }
        for _ in range(min(len(self._turns), 16, 1 + int(duration_s * _VISITS_PER_S))):
            worker = self._turns.popleft()
            if worker.pid is None or worker.channel is None:
                continue
            try:
                seen = self._visited.get(worker) or self._visited.setdefault(
                    worker, _Visited(psutil.Process(worker.pid))
                )
                if now - seen.when >= _VISIT_EVERY_S:
                    self._measure(worker.pid, seen, self._records[worker.pool.node.stage], now)
            except psutil.Error:
                continue

    def _measure(self, pid: int, seen: _Visited, record: _PoolRecord, now: float) -> None:
        if int(now / 5) != int(seen.when / 5):  # it walks the page tables, so it is done seldom
            private = seen.process.memory_full_info().uss
            record.worker_bytes = (private + (record.worker_bytes or private)) // 2
        seen.when = now
        if (times := _schedstat(pid)) is not None and times[0] > seen.busy_s:
            share = (times[1] - (seen.delay_s or 0.0)) / (times[0] - seen.busy_s)
            record.delay_share = share if record.delay_share is None else (share + record.delay_share) / 2
            seen.busy_s, seen.delay_s = times
