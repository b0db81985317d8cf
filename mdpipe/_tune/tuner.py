"""The stateful driver of one pipeline's policy."""

from __future__ import annotations

import math
from dataclasses import replace

from mdpipe._metrics.window import Budget, OpWindow, Verdict, Window, merge
from mdpipe._tune import caching, classic, explain, gauges, model, sizing
from mdpipe._tune.actions import CONCURRENCY, DEPTH, WORKERS, Action, Key, Line
from mdpipe._tune.costs import Costs, measure
from mdpipe._tune.evidence import settings_of
from mdpipe._tune.narration import Narrator, Situation, Voice
from mdpipe._tune.sharing import Demand

_DEMAND_EVERY_S = 0.5


class Tuner:
    """Feeds windows to a policy and words its decisions. When not enabled it only observes."""

    def __init__(
        self,
        policy: str,
        cadence: str,
        enabled: bool,
        voice: Voice | None = None,
        cached: caching.Wish | None = None,
    ) -> None:
        self._cache = caching.CacheState(cached or caching.Wish())
        self._narrator = Narrator(policy, cadence, voice or Voice())
        self._policy, self._cadence, self._enabled = policy, cadence, enabled
        self._classic = classic.ClassicState()
        self._model = model.ModelState(between_epochs=cadence == "epoch")  # it measures for either policy
        self._epoch: Window | None = None
        self._budget = Budget(1.0, 0, 0)
        self._demand: tuple[object, Demand] | None = None

    @property
    def bottleneck(self) -> str | None:
        """The verdict, "data" or "network"; None before there is evidence."""
        if self._policy == "classic" and self._classic.bottleneck:
            return self._classic.bottleneck
        costs = self._costs()
        return None if costs is None else "data" if costs.waited >= gauges.DATA_BOUND_WAIT else "network"

    @property
    def ops(self) -> tuple[OpWindow, ...]:
        """The ops with their latest settings and the whole run's totals; none before the first window."""
        run, settings = self._model.evidence.run, self._model.evidence.settings
        if run is None or settings is None:
            return ()
        return tuple(
            replace(
                op,
                workers=settings[Key(op.name, WORKERS)],
                depth=settings[Key(op.name, DEPTH)],
                concurrency=settings.get(Key(op.name, CONCURRENCY), op.concurrency),
            )
            for op in run.ops
        )

    @property
    def steps(self) -> int:
        run = self._model.evidence.run
        return run.steps if run else 0

    @property
    def cache_wish(self) -> caching.Wish:
        return self._cache.wish

    @property
    def cached_images(self) -> tuple[int, int]:
        """The bytes and the number of images to start another run with."""
        return self._cache.wish.nbytes, self._cache.wish.images

    def start(self) -> list[Line]:
        return self._narrator.started() if self._enabled else []

    def observe(self, window: Window, budget: Budget) -> tuple[list[Action], list[Line]]:
        if budget.cores:
            self._budget = budget
        if not self._enabled:
            self._model = model.watch(self._model, window)
            return [], []
        epoch = merge([self._epoch, window]) if self._epoch else window
        self._epoch = None if window.epoch_end else epoch
        if self._policy == "classic":
            self._model, cuts = model.fit(model.watch(self._model, window), budget)
            self._classic, actions = classic.decide(self._classic, window, budget)
            actions = cuts or actions
            self._model = model.moved(self._model, actions)
        else:
            before = self._model.costs
            self._model, actions = model.decide(self._model, window, budget)
            if (run := self._model.evidence.run) and (run.cache_room_bytes or self._cache.wish.nbytes):
                costs = None if self._model.costs is before else self._model.costs
                self._cache, changes = caching.decide(self._cache, run, costs, budget)
                actions = actions + changes
        return actions, self._lines(epoch, actions)

    def fit(self, budget: Budget) -> tuple[list[Action], list[Line]]:
        """Shrink an idle pipeline to the memory and processes that `share` left it."""
        if not self._enabled:
            return [], []
        self._model, actions = model.fit(self._model, budget)
        return actions, self._narrator.gave_way(actions, self.ops)

    def demand(self, idle: bool = False) -> Demand:
        """This pipeline's claim, for `share`. It is `idle` when its trainer is not reading from it."""
        ops, run = self.ops, self._model.evidence.run
        if run is None:
            return Demand(idle)
        held = Demand(
            idle,
            memory_bytes=max(
                gauges.held_bytes(run), sum(gauges.op_bytes(op, op.workers, op.depth) for op in ops)
            ),
            processes=sum(op.workers for op in ops if not op.remote),
            least_bytes=sum(gauges.op_bytes(op, op.min_workers, 1) for op in ops),
            least_processes=sum(op.min_workers for op in ops if not op.remote),
        )
        if not self._enabled:  # it will not shrink, so what it holds is spoken for
            return replace(held, least_bytes=held.memory_bytes, least_processes=held.processes)
        stamp = run.duration_s // _DEMAND_EVERY_S, idle, self._model.evidence.settings
        if self._demand is None or self._demand[0] != stamp:
            self._demand = stamp, self._wanted(idle)
        wanted = self._demand[1]
        return replace(
            held,
            cores=wanted.cores,
            memory_bytes=max(held.memory_bytes, wanted.memory_bytes),
            processes=max(held.processes, wanted.processes),
        )

    def finish(self) -> list[Line]:
        return self._narrator.finished(self._situation()) if self._enabled else []

    def explain(self) -> str:
        return self._narrator.explain(self._situation(), self._enabled)

    def verdict(self) -> Verdict | None:
        """On the settings that were measured, so that a resize at the very end does not void it."""
        measured, run = model.latest_window(self._model), self._model.evidence.run
        if measured is None or run is None or not measured.steps:
            return None
        costs = measure(measured, run, self._budget)
        return explain.judge(
            costs, self._budget, self._model.lessons.bounds, self._enabled, self._narrator.voice
        )

    def _costs(self) -> Costs | None:
        costs = model.latest_costs(self._model, self._budget)
        return costs if costs and costs.rate else None

    def _wanted(self, idle: bool) -> Demand:
        costs, bounds = self._costs(), self._model.lessons.bounds
        if costs is None:
            return Demand()
        plan = sizing.plan(costs, replace(self._budget, memory_bytes=2**62, processes=2**31), bounds)
        settings = settings_of(costs.window) if idle else plan.settings
        unhindered = sizing.limit(costs, replace(self._budget, cores=math.inf), bounds)
        return Demand(
            cores=unhindered.rate * costs.step_cpu_s * sizing.HEADROOM,
            memory_bytes=int(sizing.memory(costs, settings) * 1.1),
            processes=sizing.processes(costs, settings),
        )

    def _lines(self, epoch: Window, actions: list[Action]) -> list[Line]:
        if not (actions or (epoch.epoch_end and epoch.steps)):
            return self._narrator.meanwhile(epoch, self._situation)
        return self._narrator.observed(self._situation(), epoch, actions)

    def _situation(self) -> Situation:
        model = self._model
        giving_back = model.trial is not None and model.trial.kind == "give back"
        found = self.ops, model.evidence.run, self._costs(), self._budget, model.lessons.bounds
        return Situation(*found, self.bottleneck, giving_back, self._classic.notes)
