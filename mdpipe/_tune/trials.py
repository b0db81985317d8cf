"""Checking a move against what followed it, and learning bounds from the result."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from mdpipe._tune.actions import DEPTH, WORKERS, Action, Key
from mdpipe._tune.costs import Costs, OpCost, differs
from mdpipe._tune.evidence import settings_of
from mdpipe._tune.moves import BUSY_POOL, NOTICED_WAIT
from mdpipe._tune.sizing import HEADROOM, Bound

_FIRST_RETRY_S = 30.0
_LAST_RETRY_S = 3600.0
_DOUBLING_S = 2.0
_GROSS_GAIN = 0.3
_CONGESTED = 1.25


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

    def current(self, costs: Costs) -> Lessons:
        """Without the bounds that were learnt under other conditions."""
        now_s, by_name = _end_s(costs), _by_name(costs)
        kept = {}
        for key, bound in self.bounds.items():
            cost = by_name[key[0]]
            if bound.step_s is None:
                kept[key] = replace(bound, step_s=cost.step_s)
                continue
            changed = cost.load > 0.3 and differs(bound.step_s, cost.step_s, 1.4)
            if changed or costs.rate < 0.7 * bound.rate:
                continue
            if now_s < bound.until_s:
                kept[key] = bound
            elif bound.high and settings_of(costs.window)[key] >= bound.high:
                # A retry only doubles, to spare a service that may still be at its limit.
                kept[key] = replace(bound, high=2 * bound.high, until_s=now_s + _DOUBLING_S)
        return replace(self, bounds=kept)

    def with_bounds(self, bounds: Mapping[Key, Bound]) -> Lessons:
        return replace(self, bounds={**self.bounds, **bounds})

    def with_ceilings(self, highs: Mapping[Key, int], costs: Costs) -> Lessons:
        until_s = _end_s(costs) + min(_LAST_RETRY_S, _FIRST_RETRY_S * 4 ** min(self.failures, 8))
        bounds = {
            key: Bound(min(high, self.bounds.get(key, Bound()).low), high, until_s=until_s)
            for key, high in highs.items()
        }
        return replace(self.with_bounds(bounds), failures=self.failures + 1)


def drifted(
    before: Costs, after: Costs, apart_from: frozenset[str] = frozenset(), factor: float = 1.3
) -> bool:
    """Whether the cost of an op that matters, or the trainer's pace, has changed."""
    if min(before.waited, after.waited) < 0.3 and differs(before.trainer_s, after.trainer_s, 1.5):
        return True
    return any(
        max(old.load, new.load) > 0.5
        and differs(old.step_s * old.activity, new.step_s * new.activity, factor)
        for old, new in zip(before.ops, after.ops)
        if old.op.name not in apart_from
    )


def plainly_paid(trial: Trial, costs: Costs) -> bool:
    """Whether a little evidence settles it: a large gain was predicted and came, and no row got slower."""
    slowed = any(
        new.step_s > old.step_s * _CONGESTED and old.load > 0.5
        for old, new in zip(trial.before.ops, costs.ops)
    )
    return min(trial.gain, costs.rate / trial.before.rate - 1) > _GROSS_GAIN and not slowed


def check(trial: Trial, costs: Costs, lessons: Lessons) -> tuple[Lessons, list[Action], Trial | None]:
    """What was learnt, the correction if one is due, and the trial of that correction if it needs one."""
    before = trial.before
    gained = costs.rate / before.rate - 1
    if trial.kind == "knee":
        return _check_knee(trial, costs, lessons)
    if trial.kind == "give back":
        return _check_cut(trial, costs, lessons, gained)
    grown = [action for action in trial.actions if action.new > action.old]
    if drifted(before, costs, frozenset(action.op for action in grown if action.setting == WORKERS)):
        return lessons, [], None
    if trial.kind == "resize" and _crowded_out(before, costs):
        return lessons, [], None
    pools = [_by_name(costs)[action.op] for action in grown if action.setting == WORKERS]
    if trial.kind == "resize" and gained > 0 and all(pool.load < BUSY_POOL for pool in pools):
        return lessons, [], None  # the pools keep up now, so what is left is jitter, which a probe meets
    waits_less = costs.waited < 0.7 * before.waited and gained > -0.03
    if not waits_less and gained < max(0.02, min(0.15, trial.gain / 4)):
        blamed = [action for action in grown if trial.kind == "probe" or action.setting == WORKERS]
        highs = {(action.op, action.setting): action.old for action in blamed}
        reason = f"the last change did not pay: from {before.rate:.1f} to {costs.rate:.1f} steps a second"
        return lessons.with_ceilings(highs, costs), _undone(trial, reason), None
    if trial.kind == "probe":
        return (
            lessons.with_bounds({(a.op, a.setting): Bound(a.new, rate=costs.rate) for a in grown}),
            [],
            None,
        )
    if cuts := _cuts_to_knee(grown, before, costs):
        highs = {(cut.op, WORKERS): cut.new for cut in cuts if cut.setting == WORKERS}
        return lessons.with_ceilings(highs, costs), cuts, Trial("knee", tuple(cuts), costs)
    return lessons, [], None


def _crowded_out(before: Costs, after: Costs) -> bool:
    """Whether other programs took more of the machine: workers wait longer for cores, yet use fewer."""
    old, new = (
        sum(cost.op.run_delay_s or 0.0 for cost in each.ops) / each.window.duration_s
        for each in (before, after)
    )
    return new > 1.5 * old + 0.1 and after.cores_used < 0.9 * before.cores_used


def _check_cut(
    trial: Trial, costs: Costs, lessons: Lessons, gained: float
) -> tuple[Lessons, list[Action], None]:
    before, by_name = trial.before, _by_name(costs)
    reason = f"the last cut cost speed: from {before.rate:.1f} to {costs.rate:.1f} steps a second"
    culprits = [cut for cut in trial.actions if cut.setting == WORKERS and by_name[cut.op].load > 0.7]
    if before.waited < NOTICED_WAIT:
        hurt = costs.waited > before.waited + NOTICED_WAIT
        culprits = culprits or [cut for cut in trial.actions if cut.setting == DEPTH] or list(trial.actions)
    else:
        hurt = bool(culprits) and gained < -0.04
    if not hurt or drifted(before, costs):
        return lessons, [], None
    # The next try goes half as far.
    floors = {
        (cut.op, cut.setting): Bound(math.ceil(math.sqrt(cut.old * cut.new)), rate=costs.rate)
        for cut in culprits
    }
    return lessons.with_bounds(floors), _undone(replace(trial, actions=tuple(culprits)), reason), None


def _cuts_to_knee(grown: list[Action], before: Costs, costs: Costs) -> list[Action]:
    """Where rows slowed as a pool grew, workers queue for something shared: keep those that it serves."""
    cuts, old, new = [], _by_name(before), _by_name(costs)
    for action in grown:
        slowdown = new[action.op].step_s / (old[action.op].step_s or math.inf)
        if action.setting == WORKERS and slowdown > _CONGESTED and new[action.op].load > 0.8:
            knee = max(action.old, math.ceil(action.new / slowdown * HEADROOM))
            if knee < action.new:
                reason = (
                    f"rows take {slowdown:.1f} times as long in the larger pool: something shared limits it"
                )
                cuts.append(Action(action.op, WORKERS, action.new, knee, reason))
                if (depth := new[action.op].op.depth) > max(knee, old[action.op].op.depth):
                    cuts.append(Action(action.op, DEPTH, depth, max(knee, old[action.op].op.depth), reason))
    return cuts


def _check_knee(trial: Trial, costs: Costs, lessons: Lessons) -> tuple[Lessons, list[Action], None]:
    """If workers were queueing, rows are quicker again now. If they are not, the cost itself had risen."""
    old, new = _by_name(trial.before), _by_name(costs)
    mistaken = {
        cut.op
        for cut in trial.actions
        if cut.setting == WORKERS and new[cut.op].step_s > old[cut.op].step_s * (cut.new / cut.old) ** 0.7
    }
    undone = _undone(trial, "rows are not quicker in the smaller pool, so the cut cost speed")
    bounds = {key: bound for key, bound in lessons.bounds.items() if key[0] not in mistaken}
    return replace(lessons, bounds=bounds), [action for action in undone if action.op in mistaken], None


def _undone(trial: Trial, reason: str) -> list[Action]:
    return [replace(action, old=action.new, new=action.old, reason=reason) for action in trial.actions]


def _by_name(costs: Costs) -> dict[str, OpCost]:
    return {cost.op.name: cost for cost in costs.ops}


def _end_s(costs: Costs) -> float:
    return costs.window.start_s + costs.window.duration_s
