"""What each op and the trainer cost, worked out from a window."""

from __future__ import annotations

from dataclasses import dataclass

from mdpipe._metrics.window import Budget, OpWindow, Window
from mdpipe._tune import gauges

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

    @property
    def step_s(self) -> float:
        """Worker time for one trainer step, given a free core."""
        return self.rows_per_step * (self.cpu_s + self.wait_s)

    @property
    def step_cpu_s(self) -> float:
        return self.rows_per_step * self.cpu_s * self.activity

    @property
    def waits(self) -> bool:
        return self.wait_s - HOP_S * gauges.ratio(self.op.chunks, self.op.rows) > self.cpu_s

    @property
    def starved(self) -> bool:
        return self.delay_s > _STARVED * (self.cpu_s + self.wait_s + self.delay_s)

    def bytes(self, workers: int, depth: int) -> float:
        """The memory of its pool and full ring under these settings."""
        own = 0 if self.op.remote else self.op.worker_bytes or _UNSAMPLED_WORKER_BYTES
        return self.slot_bytes * self._longer(workers) * (depth + workers) + own * workers

    def chunk_steps(self, workers: int) -> float:
        """The trainer steps' worth of rows in a chunk, with this many workers."""
        return gauges.ratio(self.chunk_rows * self._longer(workers), self.rows_per_step)

    def _longer(self, workers: int) -> float:
        chunk_s = self.chunk_rows * (self.cpu_s + self.wait_s + self.delay_s)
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

    @property
    def step_cpu_s(self) -> float:
        return self.host_cpu_s + sum(cost.step_cpu_s for cost in self.ops if not cost.op.remote)


def measure(window: Window, run: Window, budget: Budget) -> Costs:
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
            warm=timed.rows > timed.cold_rows,
            activity=1.0 if used > 0.7 else used,
            load=min(1.0, gauges.ratio(op.busy_s + op.chunks * HOP_S, window.duration_s * op.workers)),
            slot_bytes=_slot_bytes(whole, rows[op.name], chunk_rows, [costs[name] for name in op.inputs]),
        )
    return Costs(
        window,
        tuple(costs.values()),
        rate=gauges.ratio(window.steps, window.duration_s),
        trainer_s=gauges.ratio(max(0.0, window.duration_s - window.trainer_wait_s), window.steps),
        host_cpu_s=gauges.ratio(host_cpu_s, window.steps),
        waited=gauges.wait_share(window),
        cores_used=cores_used,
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
    if op.run_delay_s is None:  # the platform does not say: on a full machine, assume a fair share of it
        delay_s = min(off_core_s, cpu_s * max(0.0, stretch - 1))
    else:
        delay_s = min(off_core_s, op.run_delay_s * gauges.ratio(busy_s, op.busy_s))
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
