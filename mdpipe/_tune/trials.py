"""Checking a move against what followed it, and learning bounds from the result."""

from __future__ import annotations

import math
from dataclasses import replace

from mdpipe._tune import knee
from mdpipe._tune.actions import CONCURRENCY, DEPTH, WORKERS, Action, Bound, Key
from mdpipe._tune.costs import Costs, differs
from mdpipe._tune.gauges import BUSY_POOL
from mdpipe._tune.lessons import Lessons, Trial
from mdpipe._tune.moves import NOTICED_WAIT

_GROSS_GAIN = 0.3
_SOLID_TASKS, _SOLID_S = 3, 1.5  # for each worker
_FULL_POOL = 0.7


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
        else new.step_s > old.step_s * knee.SLOWER and (old.load > 0.5 or old.waits)
        for old, new in pairs
    )
    gains = [knee.gain(old, new) - 1 for old, new in knee.widened(trial, costs)]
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
        return knee.check_cut(trial, costs, lessons)
    if trial.kind == "give back":
        return _check_cut(trial, costs, lessons, gained, waits_often)
    old, new = before.by_name, costs.by_name
    grown = [action for action in trial.actions if action.new > action.old and action.setting != CONCURRENCY]
    names = frozenset(action.op for action in grown if action.setting == WORKERS)
    saturated = {name for name in names if knee.saturated(old[name], new[name])}
    if widened := knee.widened(trial, costs):
        lessons, cuts = knee.check_more_calls(widened, costs, lessons)
        lessons, more = knee.check_more_workers(
            [a for a in grown if a.op in saturated], before, costs, lessons
        )
        return lessons, cuts + more, Trial("knee", (*cuts, *more), costs) if cuts or more else None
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
        return lessons.with_ceilings(highs, costs), trial.undone(reason), None
    if trial.kind == "probe" and not saturated:
        return (
            lessons.with_bounds({Key(a.op, a.setting): Bound(a.new, rate=costs.rate) for a in grown}),
            [],
            None,
        )
    lessons, cuts = knee.check_more_workers(grown, before, costs, lessons)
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
    before, old, new = trial.before, trial.before.by_name, costs.by_name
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
