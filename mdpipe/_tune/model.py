"""The model policy: size all pools from measured costs, check the move, and undo it if it did not pay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mdpipe._metrics.window import Budget, Window, merge
from mdpipe._tune import gauges, knee, moves, sizing, trials
from mdpipe._tune.actions import Action, Key, Settings
from mdpipe._tune.costs import Costs, measure
from mdpipe._tune.evidence import Evidence, settings_of
from mdpipe._tune.lessons import Lessons, Trial

_JUDGE_EVERY_S = 0.5
_GROSS_SUPPLY = 0.7  # a shortfall that needs little evidence
_SLIGHT_DRIFT = 1.12
_CUT_AHEAD_S = 0.5  # a cut takes time, and growing workers do not wait for it


@dataclass(frozen=True)
class ModelState:
    between_epochs: bool = False  # the "epoch" cadence
    evidence: Evidence = field(default_factory=Evidence)
    lessons: Lessons = field(default_factory=Lessons)
    trial: Trial | None = None  # the move that awaits its check
    costs: Costs | None = None  # as last judged
    judged_s: float = 0.0
    doubted: bool = False  # a move was put off once, because costs were changing
    settled: bool = False  # ample evidence called for no move, so the next needs a stronger reason


def decide(state: ModelState, window: Window, budget: Budget) -> tuple[ModelState, list[Action]]:
    state = watch(state, window)
    state, actions = fit(state, budget)
    if actions or (state.between_epochs and not window.epoch_end):
        return state, actions
    return _judge(state, window, budget)


def watch(state: ModelState, window: Window) -> ModelState:
    """Take a window in without acting on it."""
    if settings_of(window) != state.evidence.settings:  # resized by hand: there is no move of ours to check
        state = replace(state, trial=None, doubted=False, settled=False)
    return replace(state, evidence=state.evidence.add(window, state.between_epochs))


def fit(state: ModelState, budget: Budget) -> tuple[ModelState, list[Action]]:
    """Get back inside the memory and process budgets, on whatever evidence there is."""
    run = state.evidence.run
    if run is None or state.evidence.settings != settings_of(run):
        return state, []
    soon = state.evidence.footprints.growth(_CUT_AHEAD_S)
    full = sum(
        gauges.op_bytes(
            replace(op, worker_bytes=op.worker_bytes + soon.get(op.name, 0)), op.workers, op.depth
        )
        for op in run.ops
    )
    if gauges.local_workers(run) > budget.processes:
        reason = f"the budget allows {budget.processes} workers in all"
    elif max(full, gauges.held_bytes(run)) > budget.memory_bytes:
        reason = (
            f"the pipeline could take {gauges.show_bytes(max(full, gauges.held_bytes(run)))}, "
            f"and the memory budget is {gauges.show_bytes(budget.memory_bytes)}"
        )
    else:
        return state, []
    costs = latest_costs(state, budget)
    assert costs is not None
    actions = moves.squeeze(costs, sizing.cut(costs, budget), reason)
    return moved(state, actions), actions


def latest_window(state: ModelState) -> Window | None:
    """The best evidence so far, with the settings that it was measured under."""
    samples = state.evidence.steady()
    if not _enough(samples) and state.costs:
        samples = [state.costs.window]
    return merge(samples) if samples else state.evidence.run


def latest_costs(state: ModelState, budget: Budget) -> Costs | None:
    """The best estimate so far, under the present settings."""
    run, window = state.evidence.run, latest_window(state)
    if run is None or window is None:
        return None
    ops = tuple(
        replace(
            op,
            workers=now.workers,
            depth=now.depth,
            concurrency=now.concurrency,
            worker_bytes=now.worker_bytes,
        )
        for op, now in zip(window.ops, run.ops)
    )
    costs = measure(window, run, budget, state.evidence.footprints.expected())
    current = tuple(replace(cost, op=op).at(op.concurrency) for cost, op in zip(costs.ops, ops))
    stale = settings_of(window) != state.evidence.settings
    return replace(costs, window=replace(window, ops=ops), ops=current, stale=stale)


def _judge(state: ModelState, window: Window, budget: Budget) -> tuple[ModelState, list[Action]]:
    now_s, run = window.start_s + window.duration_s, state.evidence.run
    if budget.cores <= 0 or run is None or (not window.epoch_end and now_s < state.judged_s + _JUDGE_EVERY_S):
        return state, []
    samples = state.evidence.steady()
    # An epoch's end is the last chance for a while, so less evidence will do.
    strictness = 0.5 if window.epoch_end else 1.0
    if not _enough(samples, strictness):
        return state, []
    solid, ample = _solid(samples, strictness), _solid(samples, 2 * strictness)
    grown = state.evidence.footprints.expected()
    costs = measure(merge(samples), run, budget, grown)
    state = replace(state, costs=costs, judged_s=now_s)

    if trial := state.trial:
        if trial.kind == "probe":  # its gain is small, and deeper rings take cores while they fill
            if not ample:
                return state, []
            costs = measure(merge(samples[len(samples) // 3 :]), run, budget, grown)
        if not trials.is_due(trial, costs, solid):
            return state, []
        lessons, actions, next_trial = trials.check(trial, costs, state.lessons, _waits_often(samples))
        state = replace(state, lessons=lessons, trial=None)
        if actions and sizing.fits(costs, budget, {**settings_of(window), **_targets(actions)}):
            return moved(state, actions, next_trial), actions
    if solid:
        state = replace(state, lessons=state.lessons.current(costs))

    actions, trial = _propose(costs, budget, state, solid, ample)
    if not actions:
        return replace(state, doubted=state.doubted and not solid, settled=state.settled or ample), []
    # A move on costs that changed in mid-evidence would be wrong, and so would its check.
    late = _tail(samples, len(samples) // 3 if state.between_epochs else 1)
    if not state.doubted and len(late) < len(samples):
        early_costs = measure(merge(samples[: -len(late)]), run, budget)
        late_costs = measure(merge(late), run, budget, grown)
        if state.between_epochs and trials.drifted(early_costs, late_costs):
            actions, trial = _propose(late_costs, budget, state, solid, ample)
        elif not state.between_epochs and trials.drifted(early_costs, late_costs, factor=_SLIGHT_DRIFT):
            evidence = replace(state.evidence, samples=tuple(late))
            return replace(state, evidence=evidence, doubted=True), []
    return moved(state, actions, trial), actions


def _propose(
    costs: Costs, budget: Budget, state: ModelState, solid: bool, ample: bool
) -> tuple[list[Action], Trial | None]:
    bounds, settled = state.lessons.bounds, state.settled
    plan = sizing.plan(costs, budget, bounds, knee.stepwise(costs, bounds))
    if budget.strict_cores and costs.cores_used > 1.03 * budget.cores:
        reason = f"the job uses {costs.cores_used:.1f} cores, and the budget is {budget.cores:.3g}"
        if actions := moves.squeeze(costs, plan.settings, reason):
            return actions, None
    gain = min(plan.limit.rate, sizing.capacity(costs, plan.settings)) / costs.rate - 1
    gross = moves.supply(plan, settings_of(costs.window)) < _GROSS_SUPPLY
    if (solid or gross) and (actions := moves.resize(costs, budget, plan, settled)):
        return actions, Trial("resize", tuple(actions), costs, gain)
    if ample and (actions := moves.probe(costs, budget, plan, bounds)):
        return actions, Trial("probe", tuple(actions), costs)
    sure = ample or (solid and costs.waited < moves.NOTICED_WAIT)
    if sure and (actions := moves.give_back(costs, plan, settled)):
        return actions, Trial("give back", tuple(actions), costs)
    return [], None


def moved(state: ModelState, actions: list[Action], trial: Trial | None = None) -> ModelState:
    """Start on fresh evidence, under the settings that `actions` make."""
    if not actions:
        return state
    evidence = state.evidence.restarted({**(state.evidence.settings or {}), **_targets(actions)})
    return replace(state, evidence=evidence, trial=trial, doubted=False, settled=False, judged_s=0.0)


def _waits_often(samples: Sequence[Window]) -> bool:
    """Whether the trainer waited throughout, and not only in a hiccup or two."""
    return sum(gauges.wait_share(each) > moves.NOTICED_WAIT for each in samples) > len(samples) / 4


def _targets(actions: Sequence[Action]) -> Settings:
    return {Key(action.op, action.setting): action.new for action in actions}


def _tail(samples: list[Window], least: int) -> list[Window]:
    """The fewest of the latest samples that are enough."""
    counts = range(max(1, least), len(samples))
    return samples[-next((count for count in counts if _enough(samples[-count:])), len(samples)) :]


def _enough(samples: Sequence[Window], strictness: float = 1.0) -> bool:
    """Enough to see a gross shortfall."""
    seconds, steps = sum(each.duration_s for each in samples), sum(each.steps for each in samples)
    return (seconds >= 0.38 * strictness and steps >= 4 * strictness) or (seconds >= 3 and steps >= 2)


def _solid(samples: Sequence[Window], strictness: float) -> bool:
    """Enough to see a difference of a few per cent."""
    seconds, steps = sum(each.duration_s for each in samples), sum(each.steps for each in samples)
    return (seconds >= 1.5 * strictness and steps >= 24 * strictness) or (seconds >= 30 and steps >= 8)
