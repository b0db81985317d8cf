"""Finding the knee of a shared service: the calls in flight beyond which they only queue."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from mdpipe._tune import gauges, overlap
from mdpipe._tune.actions import CONCURRENCY, WORKERS, Action, Bound, Key
from mdpipe._tune.costs import Costs, OpCost

SLOWER = 1.25  # a call that takes this many times as long is queueing
NO_GAIN = 1.05
_HEADROOM = 1.3  # a worker has fewer calls in flight while its task drains
_FIRST_STEP = 64  # waits in flight that a pool of blocking workers may reach at once


def key_of(cost: OpCost) -> Key:
    """The bound on an op's calls in flight. That of a tuned `concurrency` is for all workers together."""
    return Key(cost.op.name, CONCURRENCY if cost.op.tunes_concurrency else WORKERS)


def stepwise(costs: Costs, bounds: Mapping[Key, Bound]) -> dict[Key, Bound]:
    """`bounds`, with the limits of one move: waits in flight at most double, so a knee is not far passed."""
    steps = dict(bounds)
    for cost in costs.ops:
        if cost.op.tunes_concurrency:
            most = _next_step(cost.op.in_flight)
        elif cost.waits:
            computing = cost.held_s / (cost.held_s + cost.wait_s)
            first = int(_FIRST_STEP / (1 - computing)) if computing > 0.1 else _FIRST_STEP
            most = max(cost.op.workers + 1, max(first, _next_step(cost.op.in_flight)) // cost.op.concurrency)
        else:
            continue
        bound = bounds.get(key_of(cost), Bound())
        steps[key_of(cost)] = replace(bound, high=min(most, bound.high or most))
    return steps


def _next_step(in_flight: int) -> int:
    """At most double, and through the powers of two, where the limits of services tend to lie."""
    return min(2 * in_flight, 1 << int(in_flight * SLOWER).bit_length())


def gain(old: OpCost, new: OpCost) -> float:
    """How many times the rows a second that the busy pool gives. Steps come in bursts, and would be noisy."""
    return (new.op.workers / new.row_s) / (old.op.workers / old.row_s) if old.row_s and new.row_s else 1.0


def passed(old: OpCost, new: OpCost, costs: Costs) -> bool:
    """Whether the calls that were added to an op with tuned `concurrency` mostly queue."""
    added = new.op.in_flight / old.op.in_flight
    if added <= 1 or not old.call_s:
        return False
    if new.call_s > SLOWER * old.call_s and not overlap.crowded(new, costs):
        return True
    slower = new.call_s > old.call_s * math.sqrt(added)
    return gain(old, new) < added ** (1 / 3) and (slower or new.load > gauges.BUSY_POOL)


def above(cost: OpCost, gained: float, most: int) -> int:
    """The calls in flight that saturate a service which can give `gained` times what it gave to `cost`."""
    return min(most, math.ceil(cost.op.in_flight * gained * _HEADROOM))


def set_in_flight(cost: OpCost, in_flight: int, reason: str) -> list[Action]:
    op = cost.op
    workers = max(op.min_workers, min(op.workers, in_flight))
    changes = (
        Action(op.name, WORKERS, op.workers, workers, reason),
        Action(op.name, CONCURRENCY, op.concurrency, max(1, in_flight // workers), reason),
    )
    return [action for action in changes if action.new != action.old]
