"""The moves that the model policy can propose. Each is a list of actions, empty where it does not apply."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from mdpipe._metrics.window import Budget
from mdpipe._tune import gauges, sizing
from mdpipe._tune.actions import CONCURRENCY, DEPTH, WORKERS, Action, Key, Settings
from mdpipe._tune.costs import Costs, OpCost
from mdpipe._tune.evidence import settings_of
from mdpipe._tune.sizing import Bound, Target

NOTICED_WAIT = 0.015
_KEPT_SURPLUS = 1.18  # on top of the headroom, so that noise does not cut a pool
_STRETCHED_SURPLUS = 1.4
_KEPT_DEPTH = 1.4
_SETTLED_MARGIN = 1.1  # or noise would in time carry a pool that is near the line over it
_NEVER_IDLE = 0.97
_NEAR_LIMIT = 0.95
_AT_LIMIT = 0.97
_DEPTH_FACTOR = 3


def supply(plan: Target, settings: Settings) -> float:
    """The share of its need that the worst-served pool gets."""
    return min(_supply(name, plan, settings) for name in plan.needs)


def _supply(name: str, plan: Target, settings: Settings) -> float:
    workers = settings[Key(name, WORKERS)]
    shares = [1.0, workers / (plan.needs[name] or 1.0)]
    if calls := plan.in_flight.get(name):
        shares.append(workers * settings[Key(name, CONCURRENCY)] / calls)
    return min(shares)


def resize(costs: Costs, budget: Budget, plan: Target, settled: bool) -> list[Action]:
    """Size every pool for the rate that can be reached."""
    now, enough = settings_of(costs.window), 0.9 if settled else 0.95
    if costs.waited < NOTICED_WAIT or supply(plan, now) > enough * supply(plan, plan.settings):
        return []
    if plan.limit.cause == "cores" and costs.rate > _AT_LIMIT * plan.limit.rate:
        return []
    calm = {
        key: max(now[key], value) if key.setting == DEPTH else value for key, value in plan.settings.items()
    }
    if plan.limit.cause != "cores":  # where cores run out, a pool that keeps too many takes them from others
        for cost in costs.ops:
            name = cost.op.name
            if cost.op.tunes_concurrency:
                keeps = _supply(name, plan, now) >= _supply(name, plan, calm)
            else:
                keeps = calm[Key(name, WORKERS)] < now[Key(name, WORKERS)]
            if keeps and not _surplus(cost, plan):
                calm.update({key: now[key] for key in now if key.op == name and key.setting != DEPTH})
    target = calm if sizing.fits(costs, budget, calm) else plan.settings

    def why(cost: OpCost, key: Key) -> str:
        if key.setting != DEPTH:
            return _sizing_reason(cost, plan)
        return "its results come in bursts" if target[key] > now[key] else "its memory buys more as workers"

    return _actions(costs, target, why)


def give_back(costs: Costs, plan: Target, settled: bool) -> list[Action]:
    """Release idle workers and, when the trainer does not wait, depth."""
    fed = costs.waited < NOTICED_WAIT
    margin = _SETTLED_MARGIN if settled else 1.0

    target: Settings = {}
    for cost in costs.ops:
        op = cost.op
        depth, workers = (
            plan.settings[Key(op.name, DEPTH)],
            min(op.workers, plan.settings[Key(op.name, WORKERS)]),
        )
        if fed and op.depth > _KEPT_DEPTH * depth * margin + 2 * settled:
            target[Key(op.name, DEPTH)] = depth
        if not _surplus(cost, plan, margin):
            continue
        target[Key(op.name, WORKERS)] = workers
        if op.tunes_concurrency:
            planned = plan.settings[Key(op.name, WORKERS)] * plan.settings[Key(op.name, CONCURRENCY)]
            target[Key(op.name, CONCURRENCY)] = max(1, min(op.in_flight, planned) // workers)

    def why(cost: OpCost, key: Key) -> str:
        if key.setting == DEPTH:
            return "the network is the bottleneck, so the slots are not needed"
        return f"its pool works {cost.load:.0%} of the time; {_sizing_reason(cost, plan)}"

    return _actions(costs, target, why)


def probe(costs: Costs, budget: Budget, plan: Target, bounds: Mapping[Key, Bound]) -> list[Action]:
    """Try more than the costs call for, when the trainer waits though no limit has been reached."""
    top = plan.limit
    near = 1 - NOTICED_WAIT if top.cause == "trainer" else _NEAR_LIMIT
    if costs.rate > near * top.rate or costs.cores_used > gauges.FULL_MACHINE * budget.cores:
        return []
    if budget.strict_cores and top.cause == "cores":
        return []
    wider: Settings = {}
    deeper: Settings = {}
    for cost in costs.ops:
        op = cost.op
        if (
            cost.warm
            and cost.load > gauges.BUSY_POOL
            and not cost.congested(budget)
            and not op.tunes_concurrency
        ):
            wanted = math.ceil(op.workers * min(2.0, top.rate / costs.rate) * 1.05)
            if not cost.waits and not op.remote:
                wanted = min(wanted, math.ceil(budget.cores) + 1)
            wider[Key(op.name, WORKERS)] = max(
                op.workers, sizing.allowed(cost, Key(op.name, WORKERS), wanted, bounds)
            )
        in_use = cost.activity and (cost.load > 0.3 or gauges.output_utilization(op) < 0.95)
        if in_use and sizing.worth_deepening(cost, costs):
            wanted = op.depth * _DEPTH_FACTOR
            deeper[Key(op.name, DEPTH)] = max(
                op.depth, sizing.allowed(cost, Key(op.name, DEPTH), wanted, bounds)
            )

    def why(cost: OpCost, key: Key) -> str:
        if key.setting == WORKERS:
            return f"its pool works {cost.load:.0%} of the time, and the trainer still waits"
        return "the pools keep up on average, so the waits come from jitter"

    now = settings_of(costs.window)
    if any(c.load > _NEVER_IDLE and wider.get(Key(c.op.name, WORKERS), 0) <= c.op.workers for c in costs.ops):
        return []  # a pool that never rests and cannot grow sets the pace, whatever the rings hold
    for target in ({**wider, **deeper}, wider):
        if sizing.fits(costs, budget, {**now, **target}, 0.95) and (actions := _actions(costs, target, why)):
            return actions
    return []


def squeeze(costs: Costs, most: Settings, reason: str) -> list[Action]:
    """Cut whatever is above `most`, to get back inside the budget."""
    now = settings_of(costs.window)
    return _actions(costs, {key: min(now[key], most[key]) for key in now}, lambda *_: reason)


def _surplus(cost: OpCost, plan: Target, margin: float = 1.0) -> bool:
    op, need = cost.op, plan.needs[cost.op.name]
    if op.tunes_concurrency:
        calls = plan.in_flight[op.name] * _KEPT_SURPLUS * margin
        workers = max(math.ceil(need * _KEPT_SURPLUS * margin), plan.settings[Key(op.name, WORKERS)])
        return op.concurrency > math.ceil(calls / op.workers) or op.workers > workers
    # On a full machine a pool is busier than its costs imply.
    busy = min(cost.load * cost.op.workers * sizing.HEADROOM, need * _STRETCHED_SURPLUS)
    return cost.op.workers > math.ceil(max(need * _KEPT_SURPLUS, busy) * margin)


def _sizing_reason(cost: OpCost, plan: Target) -> str:
    if cost.op.tunes_concurrency:
        calls = plan.limit.rate * cost.rows_per_step * cost.calls_per_row
        return (
            f"a call takes {1000 * cost.call_s:.3g} ms, with {1000 * cost.cpu_s / cost.calls_per_row:.3g} ms "
            f"of CPU time, and {calls:,.0f} a second can be used"
        )
    unit = "batch" if cost.op.batches else "row"
    row_ms = 1000 * (cost.cpu_s + cost.wait_s)
    return (
        f"a {unit} takes {row_ms:.3g} ms, mostly {'waiting' if cost.waits else 'computing'}, and "
        f"{plan.limit.rate * cost.rows_per_step:,.0f} a second can be used"
    )


def _actions(costs: Costs, target: Settings, why: Callable[[OpCost, Key], str]) -> list[Action]:
    now, by_name = settings_of(costs.window), costs.by_name
    return [
        Action(*key, old, target[key], why(by_name[key.op], key))
        for key, old in now.items()
        if target.get(key, old) != old
    ]
