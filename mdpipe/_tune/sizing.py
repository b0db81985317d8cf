"""The settings that measured costs call for: each pool is rate x cost plus headroom, within the budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from mdpipe._metrics.window import Budget
from mdpipe._tune import gauges, overlap
from mdpipe._tune.actions import CONCURRENCY, DEPTH, MAX_DEPTH, WORKERS, Key, Settings
from mdpipe._tune.actions import Bound as Bound
from mdpipe._tune.costs import Costs, OpCost
from mdpipe._tune.evidence import settings_of

BASE_DEPTH = 2
HEADROOM = 1.15
_ROUNDING = 0.98  # a need of 4.03 workers is 4
_MEMORY_FILL = 0.95
_MAX_RATE = 1e7
_MAX_CATCH_UP = 1.5
_SELDOM_IDLE = 0.93
_CUSHION = 2  # a ring holds this many of the pipeline's largest bursts
_MAX_CUSHION = 3  # times the depth that the op's own pool calls for
_CUSHION_MEMORY = 0.2  # of the budget, for all rings
_LARGE_SLOT_BYTES = 16 * 2**20
_MAX_CUSHION_BYTES = 256 << 20  # a ring

Cause = Literal["trainer", "cores", "remote cores", "memory", "processes", "sequential", "capped", "no gain"]


@dataclass(frozen=True)
class Limit:
    rate: float  # the most steps a second that any settings give
    cause: Cause
    op: str = ""


@dataclass(frozen=True)
class Target:
    settings: Settings
    limit: Limit
    needs: Mapping[str, float]  # workers, with headroom and before rounding
    in_flight: Mapping[str, float] = field(default_factory=dict)  # the calls needed, where those are tuned


def limit(costs: Costs, budget: Budget, bounds: Mapping[Key, Bound]) -> Limit:
    """The tightest limit, memory and process counts aside."""
    limits = [
        Limit(_rate(1, costs.trainer_s), "trainer"),
        Limit(_rate(budget.cores, costs.step_cpu_s), "cores"),
    ]
    if budget.remote_cores:
        remote_s = sum(cost.step_cpu_s for cost in costs.ops if cost.op.remote)
        limits.append(Limit(_rate(budget.remote_cores, remote_s), "remote cores"))
    for cost in costs.ops:
        op, learnt = cost.op, bounds.get(Key(cost.op.name, WORKERS), Bound()).high
        most: tuple[tuple[int | None, Cause], ...] = (
            (1 if op.sequential else None, "sequential"),
            (op.max_workers, "capped"),
            (learnt, "no gain"),
        )
        if not cost.warm:
            continue
        best = cost.at(overlap.most_concurrency(cost)) if op.tunes_concurrency else cost
        limits += [Limit(_rate(n, best.step_s * cost.activity), why, op.name) for n, why in most if n]
        if op.tunes_concurrency and (knee := bounds.get(Key(op.name, CONCURRENCY), Bound()).high):
            limits.append(Limit(_rate(knee, cost.lane_s * cost.activity), "no gain", op.name))
    return min(limits, key=lambda each: each.rate)


def plan(
    costs: Costs, budget: Budget, bounds: Mapping[Key, Bound], steps: Mapping[Key, Bound] | None = None
) -> Target:
    """`steps` are tighter bounds for the next move alone, which do not lower the rate that is aimed at."""
    top, bounds = limit(costs, budget, bounds), steps or bounds
    best = _plan_for(costs, budget, bounds, top)
    for each in (_cushioned(costs.under(best.settings), budget, bounds, best), best):
        if fits(costs, budget, each.settings, _MEMORY_FILL):
            return each
    # Depth is given up before speed, and learnt floors before the budget.
    ceilings = {key: Bound(high=bound.high) for key, bound in bounds.items()}
    for depth in (BASE_DEPTH, 1):
        ceilings.update({Key(cost.op.name, DEPTH): Bound(high=depth) for cost in costs.ops})
        best = _plan_for(costs, budget, ceilings, top)
        if fits(costs, budget, best.settings, _MEMORY_FILL):
            return best
    low, high = _largest(
        lambda part: fits(costs, budget, _plan_for(costs, budget, ceilings, top, part).settings, _MEMORY_FILL)
    )
    over = _plan_for(costs, budget, ceilings, top, high).settings
    cause: Cause = "processes" if processes(costs, over) > budget.processes else "memory"
    best = _plan_for(costs, budget, ceilings, top, low)
    deeper = {**best.settings, **{Key(cost.op.name, DEPTH): BASE_DEPTH for cost in costs.ops}}
    settings = deeper if fits(costs, budget, deeper, _MEMORY_FILL) else best.settings
    return replace(best, settings=settings, limit=Limit(min(top.rate, capacity(costs, settings)), cause))


def cut(costs: Costs, budget: Budget) -> Settings:
    """The present settings, scaled down to the budget: depth first. It needs no knowledge of rates."""

    def scaled(part: float) -> Settings:  # depths shrink as it goes from 2 to 1, and pools from 1 to 0
        settings: Settings = {}
        for op in (cost.op for cost in costs.ops):
            settings[Key(op.name, WORKERS)] = max(op.min_workers, int(op.workers * min(1.0, part)))
            depth = max(min(op.depth, BASE_DEPTH), int(op.depth * (part - 1)))
            settings[Key(op.name, DEPTH)] = depth if part >= 1 else 1 if short_of_memory else op.depth
            if op.may_overlap:  # once the pool is at its least, only fewer calls make its chunks smaller
                kept = min(1.0, part * op.workers / op.min_workers)
                shrinks = op.tunes_concurrency and short_of_memory
                settings[Key(op.name, CONCURRENCY)] = (
                    math.ceil(op.concurrency * kept) or 1 if shrinks else op.concurrency
                )
        return settings

    short_of_memory = memory(costs, settings_of(costs.window)) > budget.memory_bytes * _MEMORY_FILL
    return scaled(2 * _largest(lambda part: fits(costs, budget, scaled(2 * part), _MEMORY_FILL))[0])


def _largest(holds: Callable[[float], bool]) -> tuple[float, float]:
    """Close bounds on the largest share, from 0 to 1, for which a condition holds."""
    low, high = 0.0, 1.0
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low, high


def fits(costs: Costs, budget: Budget, settings: Settings, fill: float = 1.0) -> bool:
    within_memory = memory(costs, settings) <= budget.memory_bytes * fill
    return within_memory and processes(costs, settings) <= budget.processes


def memory(costs: Costs, settings: Settings) -> float:
    ops = costs.under(settings).ops
    return sum(c.bytes(settings[Key(c.op.name, WORKERS)], settings[Key(c.op.name, DEPTH)]) for c in ops)


def capacity(costs: Costs, settings: Settings) -> float:
    """The steps a second of the slowest pool, given free cores."""
    return min(
        _rate(settings[Key(c.op.name, WORKERS)], c.step_s * c.activity) for c in costs.under(settings).ops
    )


def allowed(cost: OpCost, key: Key, wanted: int, bounds: Mapping[Key, Bound]) -> int:
    """The value nearest to `wanted` that the user, the op's nature and earlier checks allow."""
    wanted = bounds.get(key, Bound()).clamp(wanted)
    if key.setting == DEPTH:
        return min(wanted, MAX_DEPTH)
    return gauges.worker_range(cost.op, wanted)[1]


def _plan_for(
    costs: Costs, budget: Budget, bounds: Mapping[Key, Bound], top: Limit, part: float = 1.0
) -> Target:
    settings: Settings = {}
    needs, in_flight = {}, {}
    for cost in costs.ops:
        name = cost.op.name
        if cost.op.tunes_concurrency:
            size = overlap.size(cost, costs, budget, bounds, top.rate, part)
            settings[Key(name, WORKERS)], settings[Key(name, CONCURRENCY)], needs[name], in_flight[name] = (
                size
            )
            continue
        needs[name] = part * _need(cost, costs, budget, top.rate)
        key = Key(name, WORKERS)
        settings[key] = allowed(cost, key, max(1, math.ceil(needs[name] * _ROUNDING)), bounds)
        if cost.op.may_overlap:
            settings[Key(name, CONCURRENCY)] = cost.op.concurrency
    costs = costs.under(settings)
    for cost in costs.ops:
        key = Key(cost.op.name, DEPTH)
        settings[key] = allowed(cost, key, _depth(cost, costs, settings), bounds)
    planned = Target(settings, top, needs, in_flight)
    return _throttled(costs, planned) if budget.strict_cores and top.cause == "cores" else planned


def _need(cost: OpCost, costs: Costs, budget: Budget, rate: float) -> float:
    if not cost.step_s:
        return cost.op.workers  # nothing is known of it
    cost = replace(cost, cpu_s=cost.held_s, worker_cores=1.0)
    # Spare workers add speed to computing only where there are spare cores.
    spare = gauges.ratio(budget.cores, rate * costs.step_cpu_s)
    cpu_s = cost.cpu_s * (HEADROOM if cost.op.remote else min(HEADROOM, max(1.0, spare)))
    if not cost.op.remote and not budget.strict_cores:
        # A full machine stays full only if the pools can take the trainer's core while it waits.
        free = 1 - gauges.ratio(rate * costs.host_cpu_s, budget.cores)
        cpu_s = max(cpu_s, cost.cpu_s / max(free, 1 / _MAX_CATCH_UP) / max(1.0, spare))
    if not cost.op.remote:  # workers that also wait come back at random, so on a full machine they queue
        cpu_s += cost.cpu_s * cost.wait_s / (cost.cpu_s + cost.wait_s) / max(1.0, spare) ** 3
    # Waking late lengthens a wait. Counting all delay would answer a full machine with yet more workers.
    wait_s = (cost.wait_s + min(cost.delay_s, cost.wait_s / 4)) * HEADROOM
    if cost.load > _SELDOM_IDLE and not cost.waits and costs.cores_used < gauges.FULL_MACHINE * budget.cores:
        # Other pools' bursts keep it from a core, and it has no worker to catch up with between them.
        cpu_s = max(cpu_s, cost.cpu_s + min(cost.delay_s, cost.cpu_s))
    need = rate * cost.rows_per_step * (cpu_s + wait_s)
    grows = cost.warm and cost.activity and not cost.congested(budget)
    return need if grows else min(need, cost.op.workers)


def _depth(cost: OpCost, costs: Costs, settings: Settings) -> int:
    """Ordered output leaves a pool in bursts as large as the pool, and a reading pool takes it in bursts."""
    workers = settings[Key(cost.op.name, WORKERS)]
    reader = next((other for other in costs.ops if cost.op.name in other.op.inputs), None)
    if reader is None:
        widest = max(settings[Key(other.op.name, WORKERS)] for other in costs.ops)
        return max(BASE_DEPTH, workers, min(4, widest))
    readers = settings[Key(reader.op.name, WORKERS)]
    burst = gauges.ratio(readers * reader.chunk_steps(readers) / 2, cost.chunk_steps(workers))
    return max(BASE_DEPTH, workers, min(math.ceil(burst), 2 * workers))


def worth_deepening(cost: OpCost, costs: Costs) -> bool:
    """A ring that the trainer always finds empty cushions nothing, so large slots are not spent on it."""
    return cost.slot_bytes <= _LARGE_SLOT_BYTES or costs.waited <= 0.5


def _cushioned(costs: Costs, budget: Budget, bounds: Mapping[Key, Bound], planned: Target) -> Target:
    """One slow chunk holds back all that its pool has in hand, and every ring must ride that out."""
    settings = dict(planned.settings)
    chunks = {cost.op.name: cost.chunk_steps(settings[Key(cost.op.name, WORKERS)]) for cost in costs.ops}
    burst = max(
        min(planned.needs[name], settings[Key(name, WORKERS)]) * steps for name, steps in chunks.items()
    )
    room = min(_MAX_CUSHION_BYTES, _CUSHION_MEMORY * budget.memory_bytes / len(costs.ops))
    for cost in costs.ops:
        key = Key(cost.op.name, DEPTH)
        workers, depth = settings[Key(cost.op.name, WORKERS)], settings[key]
        slot_bytes = max(1.0, cost.bytes(workers, 1) - cost.bytes(workers, 0))
        affordable = room / slot_bytes if worth_deepening(cost, costs) else 0.0
        wanted = min(gauges.ratio(_CUSHION * burst, chunks[cost.op.name]), _MAX_CUSHION * depth, affordable)
        settings[key] = allowed(cost, key, max(depth, round(wanted)), bounds)
    return replace(planned, settings=settings)


def _throttled(costs: Costs, planned: Target) -> Target:
    """Round one pool down, so that it holds the whole pipeline to the cores of the budget."""
    rate, options = planned.limit.rate, []
    for cost in costs.ops:
        if step_s := cost.step_s * cost.activity:
            low, high = gauges.worker_range(cost.op, planned.settings[Key(cost.op.name, WORKERS)])
            workers = min(high, max(low, math.floor(rate * step_s)))
            held = workers / step_s
            options.append((held > rate, abs(held - rate), cost.op.name, workers))
    if not options:
        return planned
    *_, name, workers = min(options)
    return replace(planned, settings={**planned.settings, Key(name, WORKERS): workers})


def processes(costs: Costs, settings: Settings) -> int:
    return sum(settings[Key(cost.op.name, WORKERS)] for cost in costs.ops if not cost.op.remote)


def _rate(servers: float, step_s: float) -> float:
    return min(_MAX_RATE, servers / step_s) if step_s > 0 else _MAX_RATE
