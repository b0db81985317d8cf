"""Running the tuner on a live pipeline, and dividing the process's budget among its pipelines."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from logging import WARNING
from typing import Any, TypeVar

from mdpipe._metrics.stats import OpStats
from mdpipe._metrics.window import Budget, Window
from mdpipe._plan.plan import Plan
from mdpipe._runtime import limits, messages
from mdpipe._runtime.supervisor.dispatch import Dispatcher
from mdpipe._runtime.supervisor.monitor import Monitor
from mdpipe._runtime.supervisor.pool import Pool
from mdpipe._runtime.supervisor.priority import Priority
from mdpipe._tune.actions import CACHE, CONCURRENCY, DEPTH, WORKERS, Action, Line
from mdpipe._tune.caching import Wish
from mdpipe._tune.narration import Voice
from mdpipe._tune.sharing import Demand, share
from mdpipe._tune.tuner import Tuner

_IDLE_AFTER_S = 1.0
_JUDGE_EVERY_S = 5.0

_NO_CHANGE: tuple[list[Action], list[Line]] = [], []
_T = TypeVar("_T")


class Tuning:
    def __init__(
        self,
        plan: Plan,
        dispatcher: Dispatcher,
        monitor: Monitor,
        resize: Callable[[str, int | None, int | None, int | None], None],
        send: Callable[[Any], None],
        overhead_bytes: Callable[[], int],
    ) -> None:
        settings = plan.settings
        voice = Voice(settings.autotune_implied, settings.from_loader, plan.cluster and plan.cluster.name)
        cached = Wish(*plan.cached_images) if dispatcher.images.allowed else Wish()
        self._tuner = Tuner(settings.policy, settings.cadence, settings.autotune, voice, cached)
        self._failure = ""  # why the tuning has ended
        self.total = limits.detect(
            settings.cpu_budget, settings.memory_budget, settings.local_ranks, host_cores=settings.host_cores
        )
        self.budget = self.total
        self.dispatcher = dispatcher
        self.profiled = False
        self.ended = False  # it has given up its processes, and claims no share
        self.peers: Sequence[Tuning] = [self]  # all of the process's pipelines
        self._settings = settings
        self._monitor = monitor
        self._resize = resize
        self._send = send
        self._overhead_bytes = overhead_bytes
        self._window: Window | None = None
        self._stepped = time.monotonic()  # when the trainer last read from it
        self._mappable_bytes = limits.mappable_bytes()
        self._unreported: list[Action] = []  # to the profiler; a peer's sample can act on this pipeline too
        self._judged = 0.0
        self._priority = Priority()
        self._apply([], self._tuner.start())
        self._set_budget(self.total)

    @property
    def interval_s(self) -> float:
        settings = self._settings
        monitored = self.profiled and not settings.autotune
        return (settings.monitor_interval_ms if monitored else settings.autotune_interval_ms) / 1000

    def _ask(self, call: Callable[[], _T], otherwise: _T) -> _T:
        """A fault in the tuner ends the tuning. The pipelines go on, with the sizes that they have."""
        if self._failure:
            return otherwise
        try:
            return call()
        except Exception:
            self._failure = (
                "The tuner has failed, so this pipeline keeps its present sizes and is not measured."
            )
            self._send(
                messages.Log(WARNING, f"{self._failure} Please report this:\n{traceback.format_exc()}")
            )
            return otherwise

    def explain(self) -> str:
        return self._ask(self._tuner.explain, "") or self._failure

    def bottleneck(self) -> str | None:
        return self._ask(lambda: self._tuner.bottleneck, None)

    def sample(self, now: float, epoch: int, epoch_end: bool = False, last: bool = False) -> None:
        began_s = time.process_time()
        window = self._monitor.close_window(now, epoch, epoch_end)
        if (images := self.dispatcher.images).has_use:
            window = replace(window, cache_bytes=images.nbytes, cache_room_bytes=images.room_bytes)
        if window.steps or window.trainer_wait_s:
            self._stepped = now
        if self._window is None or window.duration_s >= self.interval_s / 2:
            self._window = window
        self.share_out(now)
        pids = (worker.pid for pool in self.dispatcher.pools for worker in pool.workers if worker.pid)
        self._priority.observe(window, self.total.cores, pids)
        actions, lines = self._ask(lambda: self._tuner.observe(window, self.budget), _NO_CHANGE)
        self._monitor.tuning_cpu_s += time.process_time() - began_s
        self._apply(actions, lines)
        if self.profiled:
            self._report(now, window, last)

    def join(self, size: messages.ClusterSize) -> None:
        """The pipeline has reached its cluster, or the cluster has changed in size."""
        self.total = replace(self.total, remote_cores=size.cores)
        self._monitor.join(size.max_workers, size.link_pid)

    def _report(self, now: float, window: Window, last: bool) -> None:
        verdict = None
        if last or now >= self._judged + _JUDGE_EVERY_S:
            self._judged, verdict = now, self._ask(self._tuner.verdict, None)
        actions, self._unreported = self._unreported, []
        self._send(messages.Measured(now, window, actions, verdict))

    def share_out(self, now: float) -> None:
        whole = self.total.memory_bytes
        total = replace(self.total, memory_bytes=max(whole - self._overhead_bytes(), whole // 4))
        peers = [peer for peer in self.peers if peer is self or not peer.ended]
        if len(peers) == 1:
            self._set_budget(total)
            return
        idle = [now - peer._stepped > _IDLE_AFTER_S for peer in peers]
        demands = [peer._ask(partial(peer._tuner.demand, out), Demand(out)) for peer, out in zip(peers, idle)]
        budgets = self._ask(lambda: share(total, demands), [peer.budget for peer in peers])
        for peer, budget, out in zip(peers, budgets, idle):
            peer._set_budget(replace(budget, remote_cores=peer.total.remote_cores))
            if out:
                peer._apply(*peer._ask(partial(peer._tuner.fit, budget), _NO_CHANGE))

    def _set_budget(self, budget: Budget) -> None:
        self.budget = budget
        self.size_rings()

    def size_rings(self) -> None:
        """Rings get what the workers leave of this pipeline's share, and always enough to go on."""
        whole, workers = self.total.memory_bytes, sum([pool.memory_bytes for pool in self.dispatcher.pools])
        ring_bytes = max(self.budget.memory_bytes - workers, whole // (4 * len(self.peers)))
        self.dispatcher.set_budget(whole, int(min(ring_bytes, self._mappable_bytes)), self.total.cores)

    def _apply(self, actions: list[Action], lines: list[Line]) -> None:
        if self.profiled:
            self._unreported += actions
        self.dispatcher.images.follow(self._tuner.cache_wish)
        for action in (each for each in actions if each.setting != CACHE):
            values = (
                action.new if action.setting == each else None for each in (WORKERS, DEPTH, CONCURRENCY)
            )
            self._resize(action.op, *values)
        for line in lines:
            self._send(messages.Log(line.level, line.text, line.final))

    def finish(self) -> messages.Tuned:
        self._apply([], self._ask(self._tuner.finish, []))
        tuner, budget = self._tuner, self.budget
        return self._ask(
            lambda: messages.Tuned(tuner.ops, budget, tuner.steps, tuner.cached_images),
            messages.Tuned((), budget, 0),
        )

    def op_stats(self, pool: Pool) -> OpStats:
        op = self._window and self._window.ops[pool.node.stage]
        return OpStats(
            name=pool.node.name,
            num_parallel_workers=pool.size,
            prefetch_size=pool.stage.depth,
            pids=tuple(worker.pid for worker in pool.workers if worker.pid is not None),
            occupancy=min(1.0, op.occupancy / op.depth) if op else 0.0,
            cpu_percent=100 * op.cpu_s / op.workers / self._window.duration_s if op and self._window else 0.0,
            shared_bytes=pool.ring.nbytes,
            rows=pool.counters.rows,
            restarts=pool.restarts,
            concurrency=pool.stage.concurrency,
            retries=pool.counters.retries,
            cache_hits=pool.counters.cache_hits,
            remote=pool.node.remote,
            actors=tuple(worker.place for worker in pool.workers if worker.place is not None),
            includes=tuple(node.name for node in pool.node.includes),
        )
