"""A move that awaits its check, and the bounds that earlier checks have taught."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from mdpipe._tune.actions import CONCURRENCY, WORKERS, Action, Bound, Key
from mdpipe._tune.costs import Costs, OpCost, differs
from mdpipe._tune.evidence import settings_of

_FIRST_RETRY_S = 30.0
_EARLY_RETRY_S = 5.0
_LAST_RETRY_S = 3600.0
_DOUBLING_S = 2.0
_KNEE_STEP = 0.2


@dataclass(frozen=True)
class Trial:
    kind: Literal["resize", "probe", "give back", "knee"]
    actions: tuple[Action, ...]
    before: Costs
    gain: float = 0.0  # the predicted rise of the rate, as a share

    def undone(self, reason: str) -> list[Action]:
        return [replace(action, old=action.new, new=action.old, reason=reason) for action in self.actions]


@dataclass(frozen=True)
class Lessons:
    bounds: Mapping[Key, Bound] = field(default_factory=dict)
    failures: int = 0  # each makes the next retry later
    unqueued: frozenset[str] = frozenset()  # ops that were seen to give less with fewer calls in flight
    call_s: Mapping[str, float] = field(default_factory=dict)  # by op, when more calls last gave more rows

    def current(self, costs: Costs) -> Lessons:
        """Without the bounds that were learnt under other conditions."""
        now_s, by_name = _end_s(costs), costs.by_name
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

    def afresh(self, op: str) -> Lessons:
        """The op's service has changed: its knee may lie anywhere, and old failures delay no retry."""
        return replace(self, unqueued=self.unqueued - {op}, failures=0)

    def with_bounds(self, bounds: Mapping[Key, Bound]) -> Lessons:
        return replace(self, bounds={**self.bounds, **bounds})

    def with_ceilings(self, highs: Mapping[Key, int], costs: Costs, early: bool = False) -> Lessons:
        first_s = _EARLY_RETRY_S if early else _FIRST_RETRY_S
        until_s = _end_s(costs) + min(_LAST_RETRY_S, first_s * 4 ** min(self.failures, 8))
        knees = {key_of(cost) for cost in costs.ops if cost.waits or cost.op.tunes_concurrency}
        bounds = {}
        for key, high in highs.items():
            low = min(high, self.bounds.get(key, Bound()).low)
            bounds[key] = Bound(low, high, until_s=until_s, step=_KNEE_STEP if key in knees else 1.0)
        return replace(self.with_bounds(bounds), failures=self.failures + 1)


def key_of(cost: OpCost) -> Key:
    """The bound on an op's calls in flight. That of a tuned `concurrency` is for all workers together."""
    return Key(cost.op.name, CONCURRENCY if cost.op.tunes_concurrency else WORKERS)


def _end_s(costs: Costs) -> float:
    return costs.window.start_s + costs.window.duration_s
