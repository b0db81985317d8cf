"""Finding the knee of a shared service: the calls in flight beyond which they only queue."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from mdpipe._tune import gauges, overlap
from mdpipe._tune.actions import CONCURRENCY, DEPTH, WORKERS, Action, Bound, Key
from mdpipe._tune.costs import Costs, OpCost
from mdpipe._tune.lessons import Lessons, Trial, key_of
from mdpipe._tune.sizing import HEADROOM

SLOWER = 1.25  # a call that takes this many times as long is queueing
_NO_GAIN = 1.05
_DRAIN_HEADROOM = 1.3  # a worker has fewer calls in flight while its task drains
_SATURATED = 1.5  # a waiting row that is this much slower in a larger pool needs no other evidence
_KEPT_RATE = 0.9
_FAR_PAST = 2.0  # calls that take this many times their time without a queue are far past the knee
_FIRST_STEP = 64  # waits in flight that a pool of blocking workers may reach at once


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
    # Calls come back together, so on average each waits for half of its worker's computing.
    before_s, after_s = (cost.call_s * (1 - cost.on_core / 2) for cost in (old, new))
    if after_s > SLOWER * before_s and not overlap.crowded(new, costs):
        return True
    return gain(old, new) < added ** (1 / 3) and (_queue(old, new) or costs.waited > gauges.DATA_BOUND_WAIT)


def _queue(old: OpCost, new: OpCost) -> bool:
    return new.call_s > old.call_s * math.sqrt(new.op.in_flight / old.op.in_flight)


def _far_past(cost: OpCost, costs: Costs, lessons: Lessons, added: float = 1.0) -> bool:
    """Whether calls are so slow, even with `added` times fewer, that the service must have changed.

    It may have done so in the middle of a trial, whose two halves then say nothing about the move.
    """
    slower = cost.call_s / added / lessons.call_s.get(cost.op.name, math.inf)
    return slower > _FAR_PAST and not overlap.crowded(cost, costs)


def _above(cost: OpCost, gained: float, most: int) -> int:
    """The calls in flight that saturate a service which can give `gained` times what it gave to `cost`."""
    return min(most, math.ceil(cost.op.in_flight * gained * _DRAIN_HEADROOM))


def _set_in_flight(cost: OpCost, in_flight: int, reason: str) -> list[Action]:
    op = cost.op
    workers = max(op.min_workers, min(op.workers, in_flight))
    changes = (
        Action(op.name, WORKERS, op.workers, workers, reason),
        Action(op.name, CONCURRENCY, op.concurrency, max(1, in_flight // workers), reason),
    )
    return [action for action in changes if action.new != action.old]


def saturated(old: OpCost, new: OpCost) -> bool:
    """Whether a waiting pool's rows queue since it grew. A large pool times enough rows to show a little."""
    slower = SLOWER if old.op.in_flight >= _FIRST_STEP / 2 else _SATURATED
    return new.waits and not new.op.tunes_concurrency and new.step_s > slower * old.step_s > 0


def widened(trial: Trial, costs: Costs) -> list[tuple[OpCost, OpCost]]:
    """Before and after, each op with a tuned `concurrency` that was given more calls in flight."""
    pairs = zip(trial.before.ops, costs.ops)
    return [
        (old, new) for old, new in pairs if new.op.tunes_concurrency and new.op.in_flight > old.op.in_flight
    ]


def check_more_calls(
    pairs: list[tuple[OpCost, OpCost]], costs: Costs, lessons: Lessons
) -> tuple[Lessons, list[Action]]:
    """Cut each op whose added calls queue, and bound it there."""
    cuts: list[Action] = []
    for old, new in pairs:
        name, gained = new.op.name, gain(old, new)
        if gained > _NO_GAIN:
            call_s = {**lessons.call_s, name: old.call_s or math.inf}
            lessons = replace(lessons, unqueued=lessons.unqueued | {name}, call_s=call_s)
        if not passed(old, new, costs):
            continue
        if _far_past(new, costs, lessons, new.op.in_flight / old.op.in_flight):
            lessons = lessons.afresh(name)
        if name not in lessons.unqueued and not overlap.crowded(new, costs):
            most = max(1, old.op.in_flight // 2)  # it may have been past the knee from the start
        elif lessons.bounds.get(key_of(new), Bound()).retry or name not in lessons.unqueued:
            most = old.op.in_flight
        elif gained <= _NO_GAIN:
            most = min(new.op.in_flight, math.ceil(old.op.in_flight * HEADROOM))
        else:
            most = _above(old, gained, new.op.in_flight)
        reason = (
            f"{new.op.in_flight} calls in flight give {gained:.2f} times the rows of {old.op.in_flight}, "
            f"and a call takes {1000 * new.call_s:.3g} ms, up from {1000 * old.call_s:.3g}"
        )
        cuts += _set_in_flight(new, most, reason)
        # Where calls are no slower, or cores are short, a passing disturbance is likelier than a service.
        early = not _queue(old, new) or new.starved
        lessons = lessons.with_ceilings({key_of(new): most}, costs, early)
    return lessons, cuts


def check_more_workers(
    grown: list[Action], before: Costs, costs: Costs, lessons: Lessons
) -> tuple[Lessons, list[Action]]:
    """Where rows slowed as a pool grew, workers queue for something shared: keep those that it serves."""
    cuts, old, new = [], before.by_name, costs.by_name
    for action in grown:
        slowdown = new[action.op].step_s / (old[action.op].step_s or math.inf)
        queues = (
            slowdown > SLOWER
            and new[action.op].load > gauges.BUSY_POOL
            and not new[action.op].op.tunes_concurrency
        )
        if action.setting == WORKERS and (queues or saturated(old[action.op], new[action.op])):
            most = max(action.old, math.ceil(action.new / slowdown * HEADROOM))
            if most < action.new:
                reason = (
                    f"rows take {slowdown:.1f} times as long in the larger pool: something shared limits it"
                )
                cuts.append(Action(action.op, WORKERS, action.new, most, reason))
                if (depth := new[action.op].op.depth) > max(most, old[action.op].op.depth):
                    cuts.append(Action(action.op, DEPTH, depth, max(most, old[action.op].op.depth), reason))
    highs = {Key(cut.op, WORKERS): cut.new for cut in cuts if cut.setting == WORKERS}
    return lessons.with_ceilings(highs, costs) if highs else lessons, cuts


def check_cut(trial: Trial, costs: Costs, lessons: Lessons) -> tuple[Lessons, list[Action], Trial | None]:
    """If workers were queueing, rows are quicker again now. If they are not, the cost itself had risen."""
    old, new = trial.before.by_name, costs.by_name
    if tuned := sorted({cut.op for cut in trial.actions if new[cut.op].op.tunes_concurrency}):
        return _check_fewer_calls([(old[name], new[name]) for name in tuned], costs, lessons)
    mistaken = {
        cut.op
        for cut in trial.actions
        if cut.setting == WORKERS and new[cut.op].step_s > old[cut.op].step_s * (cut.new / cut.old) ** 0.7
    }
    undone = trial.undone("rows are not quicker in the smaller pool, so the cut cost speed")
    bounds = {key: bound for key, bound in lessons.bounds.items() if key.op not in mistaken}
    return replace(lessons, bounds=bounds), [action for action in undone if action.op in mistaken], None


def _check_fewer_calls(
    narrowed: list[tuple[OpCost, OpCost]], costs: Costs, lessons: Lessons
) -> tuple[Lessons, list[Action], Trial | None]:
    """Go on halving while that costs nothing and no smaller size is known; go back if it cost speed."""
    cuts: list[Action] = []
    raises: list[Action] = []
    doubted = False
    for old, new in narrowed:
        name, key, kept = new.op.name, key_of(new), gain(old, new)
        if far_past := _far_past(new, costs, lessons):
            lessons = lessons.afresh(name).with_ceilings({key: new.op.in_flight}, costs)
        descends = name not in lessons.unqueued
        if kept > _KEPT_RATE and (not descends or new.op.in_flight <= new.op.min_workers):
            continue
        if kept > _KEPT_RATE:
            most = new.op.in_flight // 2
            cuts += _set_in_flight(new, most, "fewer calls in flight gave as many rows")
        else:
            most = _above(new, 1 / kept, old.op.in_flight * (2 if descends and not far_past else 1))
            raises += _set_in_flight(new, most, f"the last cut left {kept:.0%} of the rows a second")
            lessons = replace(lessons, unqueued=lessons.unqueued | {name})
            doubted |= far_past
        bounds = {each: bound for each, bound in lessons.bounds.items() if each != key}
        queued = descends or new.call_s * _NO_GAIN < old.call_s
        if queued and key in lessons.bounds:
            bounds[key] = replace(lessons.bounds[key], high=most, lane_s=None)
        lessons = replace(lessons, bounds=bounds)
    if cuts:
        return lessons, cuts + raises, Trial("knee", tuple(cuts), costs)
    return lessons, raises, Trial("resize", tuple(raises), costs) if doubted and raises else None
