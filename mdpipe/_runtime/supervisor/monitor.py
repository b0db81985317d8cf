"""Turning the supervisor's running totals into windows for the tuner."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from mdpipe._metrics.window import OpWindow, Window
from mdpipe._plan.plan import Plan
from mdpipe._runtime.supervisor.pool import Counters, Pool
from mdpipe._shm import segment


@dataclass
class _PoolRecord:
    counters: Counters = field(default_factory=Counters)
    rows_taken: int = 0


def _cpu_s(process: psutil.Process | None) -> float:
    try:
        return 0.0 if process is None else sum(process.cpu_times()[:2])
    except psutil.Error:
        return 0.0


class Monitor:
    def __init__(self, plan: Plan, pools: list[Pool], segment_fd: int, trainer_pid: int) -> None:
        self.device = 0  # steps that wait for the trainer: a slot may hold several
        self.tuning_cpu_s = 0.0  # spent on sampling and deciding since the last window
        self._plan, self._pools, root = plan, pools, plan.root
        self._last_stages = [
            pools[node.stage].stage for node in ([root] if root.traits.pooled else root.pools_before())
        ]
        self._segment_fd = segment_fd
        self._trainer = psutil.Process(trainer_pid)
        self._link: psutil.Process | None = None  # the local process that talks to the cluster
        self._most_remote: int | None = None  # in each remote pool: more could not be placed
        self._records = [_PoolRecord() for _ in pools]
        self._born = self._opened = self._advanced = time.monotonic()
        self._device_s = self._empty_s = 0.0
        self._totals = self._read_totals(self._born)

    def advance(self, now: float) -> None:
        """Call before anything changes: occupancy is weighted by time."""
        elapsed, self._advanced = now - self._advanced, now
        for pool in self._pools:
            pool.counters.ready_s += pool.stage.ready * elapsed
        self._device_s += min(self.device, self._last_stages[-1].depth) * elapsed
        if not self.device:
            self._empty_s += elapsed

    def join(self, max_workers: int, link_pid: int) -> None:
        pools = sum(pool.node.remote for pool in self._pools)
        self._most_remote = max(1, max_workers // pools)
        if self._link is None:
            with contextlib.suppress(psutil.Error):
                self._link = psutil.Process(link_pid)
                *others, own_s = self._totals
                self._totals = *others, own_s + _cpu_s(self._link)  # type: ignore[assignment]

    def trainer(self, now: float) -> tuple[int, float, bool]:
        """Its steps, its seconds of waiting, and whether it waits now."""
        waited_ns, since_ns, steps = segment.read_status(self._segment_fd, segment.TRAINER_CELL)
        return steps, waited_ns / 1e9 + (max(0.0, now - since_ns / 1e9) if since_ns else 0.0), bool(since_ns)

    def _read_totals(self, now: float) -> tuple[int, float, float, float]:
        return *self.trainer(now)[:2], _cpu_s(self._trainer), time.process_time() + _cpu_s(self._link)

    def close_window(self, now: float, epoch: int, epoch_end: bool) -> Window:
        self.advance(now)
        duration_s = max(now - self._opened, 1e-9)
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
            tuning_cpu_s=self.tuning_cpu_s,
            device_size=self._device_s / duration_s,
            device_capacity=self._last_stages[-1].depth,
            device_empty_s=self._empty_s,
        )
        self._totals, self._opened, self._device_s, self._empty_s = totals, now, 0.0, 0.0
        self.tuning_cpu_s = 0.0
        return window

    def _op_window(self, pool: Pool, record: _PoolRecord, duration_s: float) -> OpWindow:
        node, stage = pool.node, pool.stage
        before = vars(record.counters)
        change: dict[str, Any] = {
            name: value and value - (before[name] or 0) for name, value in vars(pool.counters).items()
        }
        rows_taken = stage.rows_taken - record.rows_taken
        record.counters, record.rows_taken = replace(pool.counters), stage.rows_taken
        function_s, pool.function_s = tuple(pool.function_s), [0.0] * len(node.functions)
        return OpWindow(
            functions=node.functions,
            function_s=function_s,
            name=node.name,
            inputs=tuple(feeder.name for feeder in node.pools_before()),
            workers=pool.size,
            depth=stage.depth,
            min_workers=node.pool.min_workers,
            max_workers=node.pool.max_workers or (self._most_remote if node.remote else None),
            remote=node.remote,
            includes=tuple(each.name for each in node.includes),
            batches=node.traits.batches,
            concurrency=stage.concurrency,
            tunes_concurrency=node.calls.concurrency == "auto" and not pool.cannot_overlap,
            may_overlap=node.calls.concurrency is not None,
            sequential=node.traits.sequential,
            rows_per_step=node.rows_per_step,
            rows_taken=rows_taken,
            occupancy=change.pop("ready_s") / duration_s,
            slot_bytes=pool.chunker.slot_bytes,
            ring_bytes=pool.ring.nbytes,
            worker_bytes=pool.worker_bytes,
            distinct_rows=pool.passes.rows,
            passes=pool.passes.begun,
            more_passes=pool.passes.more_to_come,
            cacheable=node.stage in self._plan.cacheable,
            offloadable=node.stage in self._plan.offloadable,
            starting=max(0, pool.size - sum(worker.ready for worker in pool.workers)),
            **change,
        )
