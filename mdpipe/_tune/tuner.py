"""The stateful driver of one pipeline's policy."""

from __future__ import annotations

from dataclasses import replace
from logging import INFO, WARNING

from mdpipe._metrics.window import Budget, OpWindow, Window, merge
from mdpipe._tune import classic, gauges, log
from mdpipe._tune.actions import WORKERS, Action, Line
from mdpipe._tune.sharing import Demand


class Tuner:
    """Feeds windows to a policy and words its decisions. When not enabled it only observes."""

    def __init__(self, policy: str, cadence: str, enabled: bool) -> None:
        self._policy, self._cadence, self._enabled = policy, cadence, enabled
        self._classic = classic.State()
        self._run: Window | None = None
        self._epoch: Window | None = None

    @property
    def bottleneck(self) -> str | None:
        return self._classic.bottleneck

    @property
    def ops(self) -> tuple[OpWindow, ...]:
        """The ops with their latest settings and the whole run's totals; none before the first window."""
        return self._run.ops if self._run else ()

    @property
    def steps(self) -> int:
        return self._run.steps if self._run else 0

    def start(self) -> list[Line]:
        text = f"AutoTune started: policy {self._policy}, cadence {self._cadence}"
        return [Line(INFO, text)] if self._enabled else []

    def observe(self, window: Window, budget: Budget) -> tuple[list[Action], list[Line]]:
        run = merge([self._run, window]) if self._run else window
        epoch = merge([self._epoch, window]) if self._epoch else window
        self._run, self._epoch = run, None if window.epoch_end else epoch
        self._classic, actions = classic.decide(self._classic, window, budget)
        if not self._enabled or not window.epoch_end:
            return [], []
        lines = log.epoch_lines(epoch, run)
        level = WARNING if self.bottleneck == "data" and actions else INFO
        if self.bottleneck == "data":
            lines += log.data_bound_lines(epoch, level)
        self._run = _applied(run, actions)
        return actions, lines + [log.change_line(action, level) for action in actions]

    def demand(self, idle: bool = False) -> Demand:
        if not self._run:
            return Demand(idle)
        return Demand(idle, float("inf"), gauges.held_bytes(self._run), gauges.local_workers(self._run))

    def finish(self) -> list[Line]:
        if not self._enabled:
            return []
        return [Line(INFO, "AutoTune finished"), *(log.final_lines(self.ops) if self.ops else [])]

    def explain(self) -> str:
        return "\n".join(log.summary(self.ops))


def _applied(window: Window, actions: list[Action]) -> Window:
    ops = {op.name: op for op in window.ops}
    for action in actions:
        op = ops[action.op]
        ops[op.name] = (
            replace(op, workers=action.new) if action.setting == WORKERS else replace(op, depth=action.new)
        )
    return replace(window, ops=tuple(ops.values()))
