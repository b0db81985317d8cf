"""Checking a move against what followed it, and learning bounds from the result."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from mdpipe._tune import knee, overlap
from mdpipe._tune.actions import CONCURRENCY, DEPTH, WORKERS, Action, Bound, Key
from mdpipe._tune.costs import Costs, OpCost, differs
from mdpipe._tune.evidence import settings_of
from mdpipe._tune.gauges import BUSY_POOL
from mdpipe._tune.moves import NOTICED_WAIT
from mdpipe._tune.sizing import HEADROOM

_FIRST_RETRY_S = 30.0
_LAST_RETRY_S = 3600.0
_DOUBLING_S = 2.0
_GROSS_GAIN = 0.3
_SATURATED = 1.5  # a waiting row that is this much slower in a larger pool needs no other evidence
_KNEE_STEP = 0.2
_KEPT_RATE = 0.9
_SOLID_TASKS, _SOLID_S = 3, 1.5  # for each worker
_FULL_POOL = 0.7


@dataclass(frozen=True)
class Trial:
    kind: Literal["resize", "probe", "give back", "knee"]
    actions: tuple[Action, ...]
    before: Costs
    gain: float = 0.0  # the predicted rise of the rate, as a share


@dataclass(frozen=True)
class Lessons:
    bounds: Mapping[Key, Bound] = field(default_factory=dict)
    failures: int = 0  # each makes the next retry later
    unqueued: frozenset[str] = frozenset()  # ops that were seen to give less with fewer calls in flight

    def current(self, costs: Costs) -> Lessons:
        """Without the bounds that were learnt under other conditions."""
        now_s, by_name = _end_s(costs), _by_name(costs)
        kept, unqueued = {}, self.unqueued
        for key, bound in self.bounds.items():
            cost = by_name[key.op]
            if bound.lane_s is None:
                kept[key] = replace(bound, lane_s=cost.lane_s)
                continue
            changed = cost.load > 0.3 and differs(bound.lane_s, cost.lane_s, 1.4)
            if changed:
                unqueued -= {cost.op.name}
            if (changed and bound.step == 1) or costs.rate < 0.7 * bound.rate:
                continue
            value = cost.op.in_flight if key.setting == CONCURRENCY else settings_of(costs.window)[key]
            rounding = cost.op.workers if key.setting == CONCURRENCY else 1
            if now_s < bound.until_s and not changed:
                kept[key] = bound
            elif bound.high and value + rounding > bound.high:
                # A retry adds little at first, to spare a service that may still be at its limit.
                high = max(value + rounding, int(bound.high * (1 + bound.step)))
                step = min(1.0, 2 * bound.step)
                kept[key] = Bound(bound.low, high, cost.lane_s, bound.rate, now_s + _DOUBLING_S, step, True)
        return replace(self, bounds=kept, unqueued=unqueued)

    def with_bounds(self, bounds: Mapping[Key, Bound]) -> Lessons:
        return replace(self, bounds={**self.bounds, **bounds})

    def with_ceilings(self, highs: Mapping[Key, int], costs: Costs) -> Lessons:
        until_s = _end_s(costs) + min(_LAST_RETRY_S, _FIRST_RETRY_S * 4 ** min(self.failures, 8))
        knees = {knee.key_of(cost) for cost in costs.ops if cost.waits or cost.op.tunes_concurrency}
        bounds = {}
        for key, high in highs.items():
            low = min(high, self.bounds.get(key, Bound()).low)
            bounds[key] = Bound(low, high, until_s=until_s, step=_KNEE_STEP if key in knees else 1.0)
        return replace(self.with_bounds(bounds), failures=self.failures + 1)


def drifted(
    before: Costs, after: Costs, apart_from: frozenset[str] = frozenset(), factor: float = 1.3
) -> bool:
    """Whether the cost of an op that matters, or the trainer's pace, has changed."""
    if min(before.waited, after.waited) < 0.3 and differs(before.trainer_s, after.trainer_s, 1.5):
        return True
    return any(
        max(old.load, new.load) > 0.5
        and differs(old.lane_s * old.activity, new.lane_s * new.activity, factor)
        for old, new in zip(before.ops, after.ops)
        if old.op.name not in apart_from
    )


def _plainly_paid(trial: Trial, costs: Costs) -> bool:
    """Whether a little evidence settles it: a large gain was predicted and came, and no row got slower."""
    pairs = list(zip(trial.before.ops, costs.ops))
    slowed = any(
        knee.passed(old, new, costs)
        if new.op.tunes_concurrency
        else new.step_s > old.step_s * knee.SLOWER and old.load > 0.5
        for old, new in pairs
    )
    gains = [knee.gain(old, new) - 1 for old, new in _widened(trial, costs)]
    return min(trial.gain, *gains or [costs.rate / trial.before.rate - 1]) > _GROSS_GAIN and not slowed


def is_due(trial: Trial, costs: Costs, solid: bool) -> bool:
    """Whether there is the evidence to check it. Calls in flight are judged by tasks, and not by steps."""
    changed = {action.op for action in trial.actions if action.setting == CONCURRENCY}
    tasks = min((c.op.chunks / c.op.workers for c in costs.ops if c.op.name in changed), default=None)
    if tasks is not None and tasks < 1:
        return False
    timed = tasks is not None and tasks >= _SOLID_TASKS and costs.window.duration_s >= _SOLID_S
    return solid or (timed and trial.kind != "give back") or _plainly_paid(trial, costs)


def check(
    trial: Trial, costs: Costs, lessons: Lessons, waits_often: bool = True
) -> tuple[Lessons, list[Action], Trial | None]:
    """What was learnt, the correction if one is due, and the trial of that correction if it needs one."""
    before = trial.before
    gained = costs.rate / before.rate - 1
    if trial.kind == "knee":
        return _check_knee(trial, costs, lessons)
    if trial.kind == "give back":
        return _check_cut(trial, costs, lessons, gained, waits_often)
    if widened := _widened(trial, costs):
        return _check_calls(widened, costs, lessons)
    old, new = _by_name(before), _by_name(costs)
    grown = [action for action in trial.actions if action.new > action.old and action.setting != CONCURRENCY]
    names = frozenset(action.op for action in grown if action.setting == WORKERS)
    saturated = {name for name in names if _saturated(old[name], new[name])}
    retried = {
        name for name in names if lessons.bounds.get(Key(name, WORKERS), Bound()).retry and new[name].waits
    }
    if saturated or retried:  # steps come in bursts from such a pool, so its own times say more
        gained = min(knee.gain(old[name], new[name]) for name in saturated | retried) - 1
    if not saturated and drifted(before, costs, names):
        return lessons, [], None
    if trial.kind == "resize" and not saturated and not retried:
        if _crowded_out(before, costs):
            return lessons, [], None
        if gained > 0 and all(new[name].load < BUSY_POOL for name in names):
            return lessons, [], None  # the pools keep up now, so what is left is jitter, which a probe meets
    waits_less = costs.waited < 0.7 * before.waited and gained > -0.03
    if not waits_less and gained < (0.04 if saturated else max(0.02, min(0.15, trial.gain / 4))):
        blamed = [action for action in grown if trial.kind == "probe" or action.setting == WORKERS]
        highs = {Key(action.op, action.setting): action.old for action in blamed}
        reason = f"the last change did not pay: from {before.rate:.1f} to {costs.rate:.1f} steps a second"
        return lessons.with_ceilings(highs, costs), _undone(trial, reason), None
    if trial.kind == "probe" and not saturated:
        return (
            lessons.with_bounds({Key(a.op, a.setting): Bound(a.new, rate=costs.rate) for a in grown}),
            [],
            None,
        )
    if cuts := _cuts_to_knee(grown, before, costs):
        highs = {Key(cut.op, WORKERS): cut.new for cut in cuts if cut.setting == WORKERS}
        return lessons.with_ceilings(highs, costs), cuts, Trial("knee", tuple(cuts), costs)
    return lessons, [], None


def _saturated(old: OpCost, new: OpCost) -> bool:
    return new.waits and not new.op.tunes_concurrency and new.step_s > _SATURATED * old.step_s > 0


def _widened(trial: Trial, costs: Costs) -> list[tuple[OpCost, OpCost]]:
    """Before and after, each op with a tuned `concurrency` that was given more calls in flight."""
    pairs = zip(trial.before.ops, costs.ops)
    return [
        (old, new) for old, new in pairs if new.op.tunes_concurrency and new.op.in_flight > old.op.in_flight
    ]


def _check_calls(
    widened: list[tuple[OpCost, OpCost]], costs: Costs, lessons: Lessons
) -> tuple[Lessons, list[Action], Trial | None]:
    cuts: list[Action] = []
    for old, new in widened:
        name, gained = new.op.name, knee.gain(old, new)
        if gained > knee.NO_GAIN:
            lessons = replace(lessons, unqueued=lessons.unqueued | {name})
        if not knee.passed(old, new, costs):
            continue
        if name not in lessons.unqueued and not overlap.crowded(new, costs):
            most = max(1, old.op.in_flight // 2)  # it may have been past the knee from the start
        elif lessons.bounds.get(knee.key_of(new), Bound()).retry or name not in lessons.unqueued:
            most = old.op.in_flight
        elif gained <= knee.NO_GAIN:
            most = min(new.op.in_flight, math.ceil(old.op.in_flight * HEADROOM))
        else:
            most = knee.above(old, gained, new.op.in_flight)
        reason = (
            f"{new.op.in_flight} calls in flight give {gained:.2f} times the rows of {old.op.in_flight}, "
            f"and a call takes {1000 * new.call_s:.3g} ms, up from {1000 * old.call_s:.3g}"
        )
        cuts += knee.set_in_flight(new, most, reason)
        lessons = lessons.with_ceilings({knee.key_of(new): most}, costs)
    return lessons, cuts, Trial("knee", tuple(cuts), costs) if cuts else None


def _crowded_out(before: Costs, after: Costs) -> bool:
    """Whether other programs took more of the machine: workers wait longer for cores, yet use fewer."""
    old, new = (
        sum(cost.op.run_delay_s or 0.0 for cost in each.ops) / each.window.duration_s
        for each in (before, after)
    )
    return new > 1.5 * old + 0.1 and after.cores_used < 0.9 * before.cores_used


def _check_cut(
    trial: Trial, costs: Costs, lessons: Lessons, gained: float, waits_often: bool
) -> tuple[Lessons, list[Action], None]:
    before, old, new = trial.before, _by_name(trial.before), _by_name(costs)
    reason = f"the last cut cost speed: from {before.rate:.1f} to {costs.rate:.1f} steps a second"
    # A pool that is too small is nearly always busy, and holds the trainer up again and again.
    pools = {cut.op for cut in trial.actions if cut.setting != DEPTH and new[cut.op].load > _FULL_POOL}
    if before.waited < NOTICED_WAIT:
        hurt = costs.waited > before.waited + NOTICED_WAIT
        pools = pools if waits_often else set()
    else:
        hurt = bool(pools) and gained < -0.04
    if not hurt or drifted(before, costs):
        return lessons, [], None
    floors: dict[Key, int] = {}
    actions: list[Action] = []
    for cut in trial.actions:
        halfway = math.ceil(math.sqrt(cut.old * cut.new))
        if cut.setting == DEPTH and not pools:
            floors[Key(cut.op, DEPTH)] = halfway  # the next try goes half as far
            actions.append(replace(cut, old=cut.new, new=cut.old, reason=reason))
        elif cut.setting != DEPTH and cut.op in pools:
            back = halfway if cut.new > cut.old else min(halfway, math.ceil(cut.new / _FULL_POOL))
            actions.append(replace(cut, old=cut.new, new=back, reason=reason))
            workers = min(old[cut.op].op.workers, new[cut.op].op.workers)
            floors[Key(cut.op, cut.setting)] = back * workers if cut.setting == CONCURRENCY else back
    return (
        lessons.with_bounds({key: Bound(low, rate=costs.rate) for key, low in floors.items()}),
        actions,
        None,
    )


def _cuts_to_knee(grown: list[Action], before: Costs, costs: Costs) -> list[Action]:
    """Where rows slowed as a pool grew, workers queue for something shared: keep those that it serves."""
    cuts, old, new = [], _by_name(before), _by_name(costs)
    for action in grown:
        slowdown = new[action.op].step_s / (old[action.op].step_s or math.inf)
        queues = (
            slowdown > knee.SLOWER
            and new[action.op].load > BUSY_POOL
            and not new[action.op].op.tunes_concurrency
        )
        if action.setting == WORKERS and (queues or _saturated(old[action.op], new[action.op])):
            most = max(action.old, math.ceil(action.new / slowdown * HEADROOM))
            if most < action.new:
                reason = (
                    f"rows take {slowdown:.1f} times as long in the larger pool: something shared limits it"
                )
                cuts.append(Action(action.op, WORKERS, action.new, most, reason))
                if (depth := new[action.op].op.depth) > max(most, old[action.op].op.depth):
                    cuts.append(Action(action.op, DEPTH, depth, max(most, old[action.op].op.depth), reason))
    return cuts


def _check_knee(trial: Trial, costs: Costs, lessons: Lessons) -> tuple[Lessons, list[Action], Trial | None]:
    """If workers were queueing, rows are quicker again now. If they are not, the cost itself had risen."""
    old, new = _by_name(trial.before), _by_name(costs)
    if tuned := sorted({cut.op for cut in trial.actions if new[cut.op].op.tunes_concurrency}):
        return _check_fewer_calls([(old[name], new[name]) for name in tuned], costs, lessons)
    mistaken = {
        cut.op
        for cut in trial.actions
        if cut.setting == WORKERS and new[cut.op].step_s > old[cut.op].step_s * (cut.new / cut.old) ** 0.7
    }
    undone = _undone(trial, "rows are not quicker in the smaller pool, so the cut cost speed")
    bounds = {key: bound for key, bound in lessons.bounds.items() if key.op not in mistaken}
    return replace(lessons, bounds=bounds), [action for action in undone if action.op in mistaken], None


def _check_fewer_calls(
    narrowed: list[tuple[OpCost, OpCost]], costs: Costs, lessons: Lessons
) -> tuple[Lessons, list[Action], Trial | None]:
    """Go on halving while that costs nothing and no smaller size is known; go back if it cost speed."""
    cuts: list[Action] = []
    raises: list[Action] = []
    for old, new in narrowed:
        name, key, kept = new.op.name, knee.key_of(new), knee.gain(old, new)
        descends = name not in lessons.unqueued
        if kept > _KEPT_RATE and (not descends or new.op.in_flight <= new.op.min_workers):
            continue
        if kept > _KEPT_RATE:
            most = new.op.in_flight // 2
            cuts += knee.set_in_flight(new, most, "fewer calls in flight gave as many rows")
        else:
            most = knee.above(new, 1 / kept, 2 * old.op.in_flight if descends else old.op.in_flight)
            raises += knee.set_in_flight(new, most, f"the last cut left {kept:.0%} of the rows a second")
            lessons = replace(lessons, unqueued=lessons.unqueued | {name})
        bounds = {each: bound for each, bound in lessons.bounds.items() if each != key}
        if key in lessons.bounds and (
            descends or new.call_s * knee.NO_GAIN < old.call_s
        ):  # or nothing was queueing
            bounds[key] = replace(lessons.bounds[key], high=most, lane_s=None)
        lessons = replace(lessons, bounds=bounds)
    return lessons, cuts + raises, Trial("knee", tuple(cuts), costs) if cuts else None


def _undone(trial: Trial, reason: str) -> list[Action]:
    return [replace(action, old=action.new, new=action.old, reason=reason) for action in trial.actions]


def _by_name(costs: Costs) -> dict[str, OpCost]:
    return {cost.op.name: cost for cost in costs.ops}


def _end_s(costs: Costs) -> float:
    return costs.window.start_s + costs.window.duration_s
