"""What each op and the trainer cost, worked out from a window."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mdpipe._metrics.window import Budget, OpWindow, Window
from mdpipe._tune import gauges
from mdpipe._tune.actions import CONCURRENCY, Key, Settings

HOP_S = 120e-6  # the supervisor's CPU time for a chunk, during which the worker has no task
_UNSAMPLED_WORKER_BYTES = 8 * 2**20
_SATURATED = 0.8
_STARVED = 0.25


@dataclass(frozen=True)
class OpCost:
    """Times are a worker's, for one output row."""

    op: OpWindow
    rows_per_step: float
    cpu_s: float
    wait_s: float  # on storage, a service, a lock or the supervisor
    delay_s: float  # for a core
    chunk_rows: float
    warm: bool  # False while only workers' first chunks have been timed
    activity: float  # the share of steps that needed it: 0 for a branch of a concat that is not being read
    load: float  # the share of the pool's time spent working
    slot_bytes: float  # with the input that a slot holds by reference
    concurrency: int = 1  # that these times hold for
    call_s: float = 0.0  # the duration of one call, where calls are counted
    calls_per_row: float = 1.0
    worker_cores: float = 1.0  # more than one only where threads were seen to compute without the GIL
    grown_bytes: float = 0.0  # what a worker's own memory is expected to reach

    @property
    def held_s(self) -> float:
        """The time for which a row's computing keeps its worker from computing others."""
        return self.cpu_s / self.worker_cores

    @property
    def row_s(self) -> float:
        return self.held_s + self.wait_s + self.delay_s

    @property
    def on_core(self) -> float:
        """The share of its busy time that a worker computes, or waits for a core."""
        return gauges.ratio(self.held_s + self.delay_s, self.row_s)

    @property
    def lane_s(self) -> float:
        """The time that one step would take with a single call in flight."""
        return self.step_s * self.concurrency

    @property
    def step_s(self) -> float:
        """Worker time for one trainer step, given a free core."""
        return self.rows_per_step * (self.held_s + self.wait_s)

    @property
    def step_cpu_s(self) -> float:
        return self.rows_per_step * self.cpu_s * self.activity

    @property
    def waits(self) -> bool:
        return self.wait_s - HOP_S * gauges.ratio(self.op.chunks, self.op.rows) > self.cpu_s

    @property
    def starved(self) -> bool:
        return self.delay_s > _STARVED * self.row_s

    def congested(self, budget: Budget) -> bool:
        """Whether a remote pool has a worker for each remote core, and they queue, there or on the way."""
        return self.op.remote and self.starved and self.op.workers >= budget.remote_cores

    def at(self, concurrency: int) -> OpCost:
        """As predicted for that many calls in flight in each worker."""
        if concurrency == self.concurrency:
            return self
        more = concurrency / self.concurrency
        longer = min(more, max(1.0, gauges.CHUNK_BYTES / max(1.0, self.slot_bytes)))
        return replace(
            self,
            concurrency=concurrency,
            wait_s=max(0.0, (self.held_s + self.wait_s) / more - self.held_s),
            chunk_rows=self.chunk_rows * longer,
            slot_bytes=self.slot_bytes * longer,
        )

    def bytes(self, workers: int, depth: int) -> float:
        """The memory of its pool and full ring under these settings."""
        grown = max(self.op.worker_bytes, self.grown_bytes) or _UNSAMPLED_WORKER_BYTES
        own = 0 if self.op.remote else grown
        return self.slot_bytes * self._longer(workers) * (depth + workers) + own * workers

    def chunk_steps(self, workers: int) -> float:
        """The trainer steps' worth of rows in a chunk, with this many workers."""
        return gauges.ratio(self.chunk_rows * self._longer(workers), self.rows_per_step)

    def _longer(self, workers: int) -> float:
        chunk_s = self.chunk_rows * self.row_s
        return max(1.0, gauges.pool_chunk_s(workers) / max(chunk_s, gauges.pool_chunk_s(self.op.workers)))


@dataclass(frozen=True)
class Costs:
    window: Window
    ops: tuple[OpCost, ...]
    rate: float  # steps a second
    trainer_s: float  # a step, waits for data left out
    host_cpu_s: float  # of the trainer and the supervisor, a step
    waited: float  # the share of the trainer's time
    cores_used: float
    stale: bool = False  # measured before the last resize
    machine_load: float = 0.0  # the share of the budget's cores in use

    @property
    def by_name(self) -> dict[str, OpCost]:
        return {cost.op.name: cost for cost in self.ops}

    def under(self, settings: Settings) -> Costs:
        """As predicted for the `concurrency` in these settings."""
        if not any(cost.op.may_overlap for cost in self.ops):
            return self
        ops = (cost.at(settings.get(Key(cost.op.name, CONCURRENCY), cost.concurrency)) for cost in self.ops)
        return replace(self, ops=tuple(ops))

    @property
    def step_cpu_s(self) -> float:
        return self.host_cpu_s + sum(cost.step_cpu_s for cost in self.ops if not cost.op.remote)


def measure(window: Window, run: Window, budget: Budget, grown: Mapping[str, float] | None = None) -> Costs:
    """The costs over `window`. An op that finished no warm chunk in it is costed from the whole `run`."""
    host_cpu_s = window.trainer_cpu_s + window.supervisor_cpu_s
    local = [op for op in window.ops if not op.remote]
    cores_used = gauges.ratio(host_cpu_s + sum(op.cpu_s for op in local), window.duration_s)
    stretch = 1.0
    if cores_used > _SATURATED * budget.cores:
        stretch = gauges.ratio(
            1 + gauges.ratio(sum(op.busy_s for op in local), window.duration_s), cores_used
        )
    rows = _rows_per_step(window, run)
    costs: dict[str, OpCost] = {}
    for op, whole in zip(window.ops, run.ops):
        timed = op if op.rows > op.cold_rows else whole
        cpu_s, wait_s, delay_s, chunk_rows = _row_times(timed, stretch)
        used = gauges.ratio(max(op.rows, op.rows_taken), rows[op.name] * window.steps)
        costs[op.name] = OpCost(
            op,
            rows[op.name],
            cpu_s,
            wait_s,
            delay_s,
            chunk_rows,
            # The whole run's times are those of other values of a tuned concurrency.
            warm=timed.rows > timed.cold_rows and (timed is op or not op.tunes_concurrency),
            activity=1.0 if used > 0.7 else used,
            load=min(1.0, gauges.ratio(op.busy_s + op.chunks * HOP_S, window.duration_s * op.workers)),
            slot_bytes=_slot_bytes(whole, rows[op.name], chunk_rows, [costs[name] for name in op.inputs]),
            concurrency=op.concurrency,
            call_s=gauges.ratio(timed.in_flight_s, timed.calls),
            calls_per_row=gauges.ratio(timed.calls, timed.rows) or 1.0,
            worker_cores=max(1.0, gauges.ratio(timed.cpu_s, timed.busy_s)) if op.concurrency > 1 else 1.0,
            grown_bytes=grown.get(op.name, 0.0) if grown else 0.0,
        )
    return Costs(
        window,
        tuple(costs.values()),
        rate=gauges.ratio(window.steps, window.duration_s),
        trainer_s=gauges.ratio(max(0.0, window.duration_s - window.trainer_wait_s), window.steps),
        host_cpu_s=gauges.ratio(host_cpu_s, window.steps),
        waited=gauges.wait_share(window),
        cores_used=cores_used,
        machine_load=gauges.ratio(cores_used, budget.cores),
    )


def differs(one: float, other: float, factor: float = 1.3) -> bool:
    return one > other * factor or other > one * factor


def _row_times(op: OpWindow, stretch: float) -> tuple[float, float, float, float]:
    """A row's CPU time, wait and delay, and the rows in a chunk: from warm chunks, where there are any."""
    rows, chunks, busy_s, cpu_s = op.rows, op.chunks, op.busy_s, op.cpu_s
    if rows > op.cold_rows:
        rows, chunks = rows - op.cold_rows, chunks - op.cold_chunks
        busy_s, cpu_s = busy_s - op.cold_busy_s, cpu_s - op.cold_cpu_s
    if not rows:
        return 0.0, 0.0, 0.0, 0.0
    off_core_s = max(0.0, busy_s - cpu_s)
    delay_s = (op.run_delay_s or 0.0) * gauges.ratio(busy_s, op.busy_s)
    if op.run_delay_s is None or (op.concurrency > 1 and not op.remote):
        # The platform does not say, or not for every thread: on a full machine, assume a fair share of it.
        delay_s = max(delay_s, cpu_s * (stretch - 1))
    delay_s = min(off_core_s, delay_s)
    wait_s = off_core_s - delay_s + chunks * HOP_S
    return max(0.0, cpu_s) / rows, wait_s / rows, delay_s / rows, gauges.ratio(rows, chunks)


def _rows_per_step(window: Window, run: Window) -> dict[str, float]:
    """From the plan, or else from what each consumer took for what it made, which buffers do not skew."""
    rows: dict[str, float] = {}
    for index in reversed(range(len(window.ops))):
        op = window.ops[index]
        if op.rows_per_step is not None:
            rows[op.name] = op.rows_per_step
            continue
        reader = next((i for i, other in enumerate(window.ops) if op.name in other.inputs), None)
        rows[op.name] = 0.0
        for each in (run, window):
            made = each.steps if reader is None else each.ops[reader].rows
            if made and each.ops[index].rows_taken:
                scale = 1.0 if reader is None else rows[each.ops[reader].name]
                rows[op.name] = scale * each.ops[index].rows_taken / made
    return rows


def _slot_bytes(op: OpWindow, rows_per_step: float, chunk_rows: float, inputs: list[OpCost]) -> float:
    """An op that writes next to nothing passes its input on by reference, so its slots pin that input."""
    step_bytes = sum(gauges.ratio(each.slot_bytes, each.chunk_steps(each.op.workers)) for each in inputs)
    pinned = gauges.ratio(step_bytes * chunk_rows, rows_per_step)
    return pinned if op.slot_bytes < 0.01 * pinned else op.slot_bytes
