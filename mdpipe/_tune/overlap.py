"""Sizing an op whose `concurrency` is tuned: calls in flight from its wait, and workers from its CPU time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from mdpipe._metrics.window import Budget
from mdpipe._tune import gauges
from mdpipe._tune.actions import CONCURRENCY, MAX_CONCURRENCY, WORKERS, Bound, Key
from mdpipe._tune.costs import Costs, OpCost

_HEADROOM = 1.25  # of calls in flight, which cost little
_GIL_HEADROOM = 1.3  # of workers: calls queue for a GIL that is nearly always held
_GIL_BOUND = 0.85  # the share of a worker's busy time that it computes or waits for a core
_LEAST_ROUNDS = 2  # of calls in a task, or its drain takes most of its time


class Size(NamedTuple):
    workers: int
    concurrency: int
    workers_needed: float  # with headroom and before rounding
    in_flight_needed: float


def most_concurrency(cost: OpCost) -> int:
    """A worker gains nothing from more calls than its task can hold, or than its GIL can serve."""
    call_bytes = gauges.ratio(cost.slot_bytes, cost.chunk_rows * cost.calls_per_row)
    most = max(1, min(MAX_CONCURRENCY, int(gauges.CHUNK_BYTES / _LEAST_ROUNDS / max(1.0, call_bytes))))
    return min(most, cost.concurrency) if cost.on_core > _GIL_BOUND else most


def size(
    cost: OpCost, costs: Costs, budget: Budget, bounds: Mapping[Key, Bound], rate: float, part: float
) -> Size:
    """The size for `rate` steps a second, or for a `part` of that where the budget is short."""
    op, most = cost.op, most_concurrency(cost)
    if not cost.step_s:  # nothing is known of it
        workers = max(op.min_workers, math.ceil(op.workers * part))
        return Size(workers, op.concurrency, op.workers * part, op.in_flight * part)
    needed = part * rate * cost.lane_s * _HEADROOM
    cores = part * rate * cost.rows_per_step * cost.held_s * _GIL_HEADROOM
    workers_needed = max(cores, needed / most / _HEADROOM)
    if cost.load > gauges.BUSY_POOL and costs.waited > gauges.DATA_BOUND_WAIT:
        needed = max(needed, part * op.in_flight)  # they are all in use, though some of them wait for a core
    if not cost.warm or not cost.activity or cost.congested(budget):
        needed, workers_needed = min(needed, op.in_flight), min(workers_needed, op.workers)
    elif not op.remote and costs.cores_used > gauges.FULL_MACHINE * budget.cores:
        needed = min(needed, op.in_flight)  # calls are slow because they queue for a core
    bound = bounds.get(Key(op.name, CONCURRENCY), Bound())
    in_flight = bound.clamp(math.ceil(needed))
    reached = min(1.0, gauges.ratio(in_flight * _HEADROOM, needed))  # a bound may hold it below the rate
    workers_needed = max(workers_needed * reached, min(workers_needed, op.workers))
    # With two workers, one keeps calls in flight while the other's task drains.
    least = min(2, op.workers) if part == 1 and needed > 2 * _LEAST_ROUNDS else 1
    wanted = bounds.get(Key(op.name, WORKERS), Bound()).clamp(max(least, math.ceil(workers_needed)))
    workers = gauges.worker_range(op, min(wanted, in_flight))[1]
    each = math.ceil(in_flight / workers)
    if bound.high and each * workers > bound.high:
        each -= 1
    return Size(workers, max(1, min(each, most)), workers_needed, needed)


def crowded(cost: OpCost, costs: Costs) -> bool:
    """Whether queueing for the GIL or a core may be what makes its calls slower."""
    return cost.on_core > 0.5 or (not cost.op.remote and costs.machine_load > 0.7)
