"""Follows every chunk through a chain of pools, in simulated time.

A chunk computes, waits, and then queues for the supervisor. All that computes shares the cores by the
kernel's weights. The runtime's own code sizes the chunks, but for the batch op's, which are one batch each.
Overlapped calls are followed one by one. Results leave a ring in order, and a full ring stops its pool.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import random
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mdpipe._metrics.window import Budget, OpWindow, Window
from mdpipe._plan.plan import PlanNode
from mdpipe._plan.settings import Settings
from mdpipe._runtime.supervisor.chunking import Chunker, chunk_ceiling
from mdpipe._schedule.groups import Groups
from mdpipe._schedule.stage import Stage
from mdpipe._schedule.task import CallTotals, TaskResult
from mdpipe._tune import gauges
from mdpipe._tune.actions import CACHE, Action, Line
from mdpipe._tune.costs import HOP_S
from mdpipe._tune.tuner import Tuner

from .calls import Flight
from .cores import Tasks, speeds
from .images import Images
from .parts import Op, Pool, Trainer

__all__ = ["Op", "Simulation", "Trainer", "rate", "speeds"]


FORK_S = 6e-3
INTERVAL_S = 0.1


class Simulation:
    """`ops` and a batch op after them, read by `trainer`. `noise` is the spread of each chunk's time."""

    def __init__(
        self,
        ops: list[Op],
        trainer: Trainer,
        budget: Budget,
        tuner: Tuner | None = None,
        *,
        machine_cores: float | None = None,
        noise: float = 0.0,
        seed: int = 0,
    ) -> None:
        self.ops = [*ops, Op(cpu_s=1e-6, workers=1, row_bytes=0)]
        self.trainer, self.budget, self.tuner = trainer, budget, tuner
        self.images = next((Images(op, trainer) for op in ops if op.decode_s), None)
        self.now_s = 0.0
        self.windows: list[Window] = []
        self.decisions: list[tuple[float, list[Action]]] = []
        self.lines: list[Line] = []
        names = ["MapOp"] * len(ops) + ["BatchOp"]
        self._pools = [
            self._pool(op, f"{kind}(ID:{len(self.ops) + 1 - index})")
            for index, (kind, op) in enumerate(zip(names, self.ops))
        ]
        self._cores = machine_cores or budget.cores
        self.noise, self._random = noise, random.Random(seed)
        self._order = itertools.count()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._hosts, self._workers = Tasks(), Tasks()
        self._hops: deque[Callable[[], None]] = deque()  # the supervisor's queue
        self._totals: dict[str, Any] = defaultdict(int)
        self._opened_s, self._epoch, self._epoch_steps = 0.0, 0, 0
        self._starved_since: float | None = 0.0
        self._after(INTERVAL_S, self._tick)
        self._dispatch(0)

    def run(self, seconds: float) -> list[Window]:
        """Go on for `seconds`, and return the windows that closed meanwhile."""
        end_s, first = self.now_s + seconds, len(self.windows)
        hosts, workers, timers = self._hosts, self._workers, self._timers
        while True:
            host, worker = speeds(self._cores, len(hosts.due), len(workers.due))
            next_s, due = timers[0][0], timers
            for tasks, speed in ((hosts, host), (workers, worker)):
                if tasks.due and (at_s := self.now_s + (tasks.due[0][0] - tasks.progress_s) / speed) < next_s:
                    next_s, due = at_s, tasks.due
            next_s = min(next_s, end_s)
            hosts.progress_s += (next_s - self.now_s) * host
            workers.progress_s += (next_s - self.now_s) * worker
            self.now_s = next_s
            if next_s >= end_s:
                return self.windows[first:]
            heapq.heappop(due)[2]()

    def optimum(self) -> float:
        """Steps a second that no settings can beat, from the true costs and with free hand-overs."""
        batch, trainer = self.trainer.batch, self.trainer
        cpu_s = trainer.cpu_s + batch * sum(op.cpu_s for op in self.ops)
        rates = [self.budget.cores / cpu_s, 1 / (trainer.cpu_s + trainer.wait_s or 1e-9)]
        for op in self.ops:
            most = 1 if op.sequential else op.max_workers or math.inf
            row_s = op.cpu_s if op.auto else max(op.cpu_s, (op.cpu_s + op.wait_s) / (op.concurrency or 1))
            rates += [most / batch / (row_s or 1e-12), op.served / batch / (op.wait_s or 1e-12)]
        return min(rates)

    def _after(self, seconds: float, then: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.now_s + seconds, next(self._order), then))

    def _compute(self, tasks: Tasks, seconds: float, then: Callable[[], None]) -> None:
        heapq.heappush(tasks.due, (tasks.progress_s + seconds, next(self._order), then))

    def _hop(self, then: Callable[[], None]) -> None:
        self._hops.append(then)
        if len(self._hops) == 1:
            self._compute(self._hosts, HOP_S, self._hopped)

    def _hopped(self) -> None:
        self._totals["supervisor_cpu_s"] += HOP_S
        then = self._hops.popleft()
        if self._hops:
            self._compute(self._hosts, HOP_S, self._hopped)
        then()

    def _jitter(self) -> float:
        return math.exp(self._random.gauss(-(self.noise**2) / 2, self.noise)) if self.noise else 1.0

    def _pool(self, op: Op, name: str) -> Pool:
        node = PlanNode(name, Groups(), align=self.trainer.batch)
        stage = Stage(node, Settings(), lambda chunk: None)
        chunker = Chunker(stage)
        chunker.ceiling_bytes = chunk_ceiling(self.budget.memory_bytes, len(self.ops))
        chunker.cores = self.budget.cores
        stage.concurrency = stage.chunk_units = op.concurrency or 1
        return Pool(op, name, op.workers, op.workers, stage, chunker, born_s=[0.0] * op.workers)

    def _account(self, pool: Pool) -> None:
        if pool.ready:
            pool.totals["occupancy"] += len(pool.ready) * (self.now_s - pool.changed_s)
        else:
            pool.totals["empty_s"] += self.now_s - pool.changed_s
        pool.changed_s = self.now_s

    def _take(self, index: int, most: int) -> int:
        pool, taken = self._pools[index], 0
        self._account(pool)
        while pool.ready and taken < most:
            rows = min(most - taken, pool.ready[0])
            taken += rows
            pool.ready[0] -= rows
            if not pool.ready[0]:
                pool.ready.popleft()
        pool.totals["rows_taken"] += taken
        self._dispatch(index)
        return taken

    def _dispatch(self, index: int) -> None:
        pool = self._pools[index]
        while pool.busy < pool.started and pool.busy < pool.op.workers and len(pool.ready) < pool.op.depth:
            batch = self.trainer.batch
            rows = batch if pool is self._pools[-1] else pool.stage.units_from(pool.position)
            if index:
                if pool.gathered < rows and self._pools[index - 1].ready:
                    pool.gathered += self._take(index - 1, rows - pool.gathered)
                if pool.gathered < rows:  # a short chunk must end where a batch does
                    rows = pool.gathered - (pool.position + pool.gathered) % batch
                    if pool.stage.concurrency > 1 and rows < pool.stage.chunk_units // 2:
                        return
                if rows <= 0:
                    return
                pool.gathered -= rows
            self._work(index, rows)

    def _work(self, index: int, rows: int) -> None:
        pool, began_s, jitter = self._pools[index], self.now_s, self._jitter()
        op, chunk, cold = pool.op, [rows, 0], pool.cold > 0
        pool.busy, pool.cold = pool.busy + 1, pool.cold - cold
        pool.flight.append(chunk)
        pool.position += rows
        cpu_s = rows * op.cpu_s * jitter + cold * op.warm_up_s
        images = self.images if self.images and op is self.images.op else None
        hits = images.begin(rows) if images else 0
        cpu_s -= hits * (op.decode_s - op.hit_s) * jitter

        def computed() -> None:
            pool.waiting += 1
            delay_s = max(0.0, self.now_s - began_s - cpu_s)
            wait_s = rows * op.wait_s * jitter * max(1.0, pool.waiting / op.served)
            if wait_s:
                self._after(wait_s, lambda: waited(delay_s))
            else:
                waited(delay_s)

        def waited(delay_s: float) -> None:
            pool.waiting -= 1
            busy_s = self.now_s - began_s
            self._hop(lambda: finished(delay_s, busy_s))

        def landed(in_flight_s: float) -> None:
            busy_s = self.now_s - began_s
            self._hop(lambda: finished(0.0, busy_s, CallTotals(rows, in_flight_s, 0, False, False)))

        def finished(delay_s: float, busy_s: float, calls: CallTotals | None = None) -> None:
            totals = pool.totals
            if images:
                images.count(rows, hits, totals)
            if calls:
                totals["calls"] += calls.calls
                totals["in_flight_s"] += calls.in_flight_s
            for prefix in ("", "cold_")[: 1 + cold]:
                totals[prefix + "rows"] += rows
                totals[prefix + "chunks"] += 1
                totals[prefix + "busy_s"] += busy_s
                totals[prefix + "cpu_s"] += cpu_s
            totals["run_delay_s"] += delay_s
            if not cold or not pool.chunker.slot_bytes:
                nbytes = rows * op.row_bytes
                outcome = TaskResult(
                    [], rows, busy_s=busy_s, cpu_s=cpu_s, written_bytes=nbytes, delay_s=delay_s, calls=calls
                )
                pool.chunker.observe(outcome, rows, nbytes, op.workers, self.now_s)
            pool.busy, chunk[1] = pool.busy - 1, 1
            self._account(pool)
            while pool.flight and pool.flight[0][1]:
                pool.ready.append(pool.flight.popleft()[0])
            if pool is not self._pools[-1]:
                self._dispatch(index + 1)
            elif self._starved_since is not None:
                self._step()
            self._dispatch(index)

        if op.concurrency:
            cpu_s, compute = rows * op.cpu_s, functools.partial(self._compute, self._workers)
            Flight(pool, rows, lambda: self.now_s, self._after, compute, self._jitter, landed)
        else:
            self._compute(self._workers, cpu_s, computed)

    def _step(self) -> None:
        if self._starved_since is None:
            self._starved_since = self.now_s
        if not self._pools[-1].ready:
            return
        self._totals["trainer_wait_s"] += self.now_s - self._starved_since
        self._starved_since = None
        self._take(-1 % len(self._pools), self.trainer.batch)
        cpu_s, wait_s = (
            seconds * self._jitter() ** 0.3 for seconds in (self.trainer.cpu_s, self.trainer.wait_s)
        )
        self._totals["steps"] += 1
        self._totals["trainer_cpu_s"] += cpu_s
        self._compute(self._hosts, cpu_s, lambda: self._after(wait_s, self._stepped))

    def _stepped(self) -> None:
        self._epoch_steps += 1
        if self._epoch_steps != self.trainer.epoch_steps:
            return self._step()
        self._close_window(epoch_end=True)
        self._epoch, self._epoch_steps = self._epoch + 1, 0
        return self._after(self.trainer.pause_s, self._step)

    def _tick(self) -> None:
        self._after(INTERVAL_S, self._tick)
        if self._totals["steps"] or any(pool.busy or pool.totals["chunks"] for pool in self._pools):
            self._close_window()

    def _close_window(self, epoch_end: bool = False) -> None:
        duration_s = max(1e-9, self.now_s - self._opened_s)
        if self._starved_since is not None:
            self._totals["trainer_wait_s"] += self.now_s - self._starved_since
            self._starved_since = self.now_s
        ops: list[OpWindow] = []
        for pool in self._pools:
            self._account(pool)
            op, totals, pool.totals = pool.op, pool.totals, defaultdict(int)
            empty_s, slot_bytes = totals.pop("empty_s", 0.0), pool.chunker.slot_bytes
            totals["occupancy"] /= duration_s
            if self.images and op is self.images.op:
                totals |= self.images.passes()
            ops.append(
                OpWindow(
                    pool.name,
                    tuple(each.name for each in ops[-1:]),
                    op.workers,
                    op.depth,
                    max_workers=op.max_workers,
                    sequential=op.sequential,
                    rows_per_step=self.trainer.batch,
                    output_bytes=totals["rows"] * op.row_bytes,
                    slot_bytes=slot_bytes,
                    ring_bytes=slot_bytes * (min(op.depth, len(pool.ready)) + op.workers),
                    worker_bytes=op.worker_bytes + self._cached(pool) // max(1, len(pool.born_s)),
                    concurrency=op.concurrency or 1,
                    may_overlap=op.concurrency is not None,
                    tunes_concurrency=op.auto,
                    starting=max(0, op.workers - pool.started),
                    **totals,
                )
            )
        window = Window(self._opened_s, duration_s, tuple(ops), self._epoch, epoch_end, **self._totals)
        window = replace(
            window, device_size=ops[-1].occupancy, device_capacity=ops[-1].depth, device_empty_s=empty_s
        )
        if self.images and self.tuner:
            self.images.follow(self.tuner.cache_wish, self.budget.memory_bytes - gauges.held_bytes(window))
            window = replace(window, cache_bytes=self.images.nbytes, cache_room_bytes=self.images.room_bytes)
        self._opened_s, self._totals = self.now_s, defaultdict(int)
        self.windows.append(window)
        if self.tuner:
            actions, lines = self.tuner.observe(window, self.budget)
            self.lines += lines
            if actions:
                self.decisions.append((self.now_s, actions))
                self.apply(actions)

    def _cached(self, pool: Pool) -> int:
        ages = (min(1.0, (self.now_s - born_s) / pool.op.cache_s) for born_s in pool.born_s)
        return int(pool.op.cache_bytes * sum(ages)) if pool.op.cache_bytes else 0

    def apply(self, actions: list[Action]) -> None:
        for action in (each for each in actions if each.setting != CACHE):
            index, pool = next(each for each in enumerate(self._pools) if each[1].name == action.op)
            if action.setting == "prefetch_size":
                pool.op.depth = action.new
                self._dispatch(index)
                continue
            if action.setting == "concurrency":
                pool.op.concurrency = pool.stage.concurrency = action.new
                pool.chunker.follow_concurrency()
                continue
            del pool.born_s[action.new :]
            pool.op.workers, pool.started = action.new, min(pool.started, action.new)
            for count in range(action.new - pool.started):
                self._after((count + 1) * FORK_S, lambda index=index: self._forked(index))

    def _forked(self, index: int) -> None:
        pool = self._pools[index]
        if pool.started < pool.op.workers:
            pool.started, pool.cold = pool.started + 1, pool.cold + 1
            pool.born_s.append(self.now_s)
            self._dispatch(index)


def rate(windows: list[Window]) -> float:
    return sum(window.steps for window in windows) / sum(window.duration_s for window in windows)
