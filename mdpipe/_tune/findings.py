"""What was measured, in words. `explain`, the log and the report all take theirs from here, so they agree."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mdpipe._metrics.text import show_bytes, show_seconds
from mdpipe._metrics.window import Budget, OpWindow, Window
from mdpipe._tune import gauges, sizing
from mdpipe._tune.advice import advice
from mdpipe._tune.costs import Costs, OpCost
from mdpipe._tune.voice import Voice

BUSY_POOL = 0.5  # a pool with less load than this holds nothing up
_SPARE_CORES = 0.7  # a job that uses less of its budget than this has not filled the machine itself
_LEAST_WAIT_S = 2e-4  # a shorter wait may be noise, and a thread would cost a good part of it


def own_time_s(cost: OpCost) -> float:
    """A worker's time for one row, given a free core."""
    return cost.held_s + cost.wait_s


def lacks_a_core(cost: OpCost) -> bool:
    return cost.starved and cost.load > BUSY_POOL


def leaves_cores(costs: Costs, budget: Budget) -> bool:
    return costs.cores_used < _SPARE_CORES * budget.cores


def crowded_out(costs: Costs, budget: Budget) -> list[OpCost]:
    """The ops that wait for a core although the job leaves cores unused, so other programs must have them."""
    if not leaves_cores(costs, budget) or budget.strict_cores:
        return []
    return [cost for cost in costs.ops if lacks_a_core(cost) and not cost.op.remote]


def cores(costs: Costs, budget: Budget) -> str:
    others = ", and other programs have the rest" if crowded_out(costs, budget) else ""
    return f"The job used {costs.cores_used:.1f} of {budget.cores:.3g} cores{others}."


def worst_hit(crowded: Sequence[OpCost]) -> OpCost:
    return max(crowded, key=lambda cost: cost.delay_s * cost.rows_per_step)


def other_programs(crowded: Sequence[OpCost], voice: Voice) -> str:
    name = voice.subject(worst_hit(crowded).op.name)
    return f"{name} waits for cores that other programs use. Run them elsewhere."


def could_overlap(cost: OpCost, voice: Voice) -> bool:
    """Whether an op waits, has the argument `concurrency`, and was not given it."""
    op = cost.op
    takes_it = (voice.loader or bool(op.functions)) and not op.sequential
    return takes_it and not op.may_overlap and cost.waits and cost.wait_s > _LEAST_WAIT_S


def notes(costs: Costs, totals: Sequence[OpWindow], budget: Budget, voice: Voice) -> list[str]:
    """What a table of the ops cannot show. Retries are counted over the whole run, whose ops are `totals`."""
    found = []
    for cost, total in zip(costs.ops, totals):
        name = voice.subject(cost.op.name)
        found += [
            _function_shares(cost.op),
            _core_delay(cost, name, "batch" if voice.loader or cost.op.batches else "row"),
            _calls(cost.op, name, costs.window.duration_s),
            retries(total, voice) if total.retries else "",
            _overlap_advice(cost, name) if could_overlap(cost, voice) else "",
        ]
    found += [_cached_images(costs.window), *advice(costs, totals, budget)]
    return list(dict.fromkeys(filter(None, found)))


def _cached_images(window: Window) -> str:
    if not window.cache_bytes:
        return ""
    hits, decoded = sum(op.cache_hits for op in window.ops), sum(op.decoded for op in window.ops)
    return (
        f"AutoTune keeps {show_bytes(window.cache_bytes)} of decoded images, "
        f"and {gauges.ratio(hits, hits + decoded):.0%} of the images came from there."
    )


def retries(total: OpWindow, voice: Voice) -> str:
    return f"Retries in {voice.subject(total.name)}: {total.retries:,}, for {total.calls:,} calls."


def _function_shares(op: OpWindow) -> str:
    if (total_s := sum(op.function_s)) <= 0:
        return ""
    shares = (f"{name} {seconds / total_s:.0%}" for name, seconds in zip(op.functions, op.function_s))
    return f"Time in {op.name}, by function: {', '.join(shares)}."


def _core_delay(cost: OpCost, name: str, unit: str) -> str:
    if not lacks_a_core(cost):
        return ""
    return (
        f"A {unit} of {name} takes {show_seconds(own_time_s(cost))}, "
        f"and waits {show_seconds(cost.delay_s)} more for a core."
    )


def _calls(op: OpWindow, name: str, duration_s: float) -> str:
    if not op.may_overlap or not op.calls:
        return ""
    return (
        f"Calls in flight in {name}: {gauges.ratio(op.in_flight_s, duration_s):,.1f} on average, "
        f"with concurrency={op.concurrency} in each worker. "
        f"A call takes {show_seconds(op.in_flight_s / op.calls)}."
    )


def _overlap_advice(cost: OpCost, name: str) -> str:
    op = cost.op
    # Threads take over the waiting. The computing still needs processes, because of the GIL.
    needed = max(1, math.ceil(op.workers * cost.load * sizing.HEADROOM * cost.cpu_s / own_time_s(cost)))
    if needed < op.workers:
        gain = f"{needed} worker{'s' * (needed > 1)} could then do the work of these {op.workers}"
        extra, verb = op.workers - needed, "saving about {}"
    else:
        gain = "rows could then overlap without more workers"
        extra, verb = 1, "saving about {} for each"
    saving = f", {verb.format(show_bytes(extra * op.worker_bytes))}" if op.worker_bytes else ""
    return (
        f"Workers wait for {cost.wait_s / own_time_s(cost):.0%} of their time in {name}. "
        f'If it is safe to call from several threads, give concurrency="auto": {gain}{saving}.'
    )
