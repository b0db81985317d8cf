"""What the tuner says, and when."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from logging import DEBUG, INFO, WARNING
from typing import NamedTuple

from mdpipe._metrics.window import Budget, OpWindow, Window
from mdpipe._tune import explain, findings, log, sizing
from mdpipe._tune.actions import CACHE, Action, Key, Line
from mdpipe._tune.costs import Costs
from mdpipe._tune.diagnosis import diagnose
from mdpipe._tune.sizing import Bound
from mdpipe._tune.voice import Voice as Voice

# A user who did not ask for the log is warned only once the trainer has lost this much, and still waits.
_LOST_S = 5.0
_LOST_SHARE = 0.1
_STEADY_STEPS = 16


class Situation(NamedTuple):
    ops: tuple[OpWindow, ...]  # with their latest settings
    run: Window | None
    costs: Costs | None
    budget: Budget
    bounds: Mapping[Key, Bound]
    bottleneck: str | None
    giving_back: bool
    notes: Sequence[str]  # the classic policy's


class Narrator:
    def __init__(self, policy: str, cadence: str, voice: Voice) -> None:
        self._policy, self._cadence, self.voice = policy, cadence, voice
        self._warned = self._advised = False
        self._looked_s = 0.0

    def started(self) -> list[Line]:
        cadence = "epoch" if self._policy == "classic" else self._cadence
        return self._said([Line(INFO, f"AutoTune started: policy {self._policy}, cadence {cadence}")])

    def observed(self, now: Situation, epoch: Window, actions: list[Action]) -> list[Line]:
        """After a change, or at the end of an epoch."""
        if now.run is None:
            return []
        lines = log.epoch_lines(epoch, now.run) if epoch.epoch_end else []
        costs, starved = now.costs, now.bottleneck == "data"
        gives_back = not starved if self._policy == "classic" else now.giving_back
        # A shortage is news when it is first seen or acted on; after that the pipeline is steady.
        acts = any(action.setting != CACHE or action.new > action.old for action in actions)
        level = WARNING if (acts and not gives_back) or (starved and not self._warned) else INFO
        if starved:
            self._warned = True
            judged = costs.window if costs and self._policy == "model" and not epoch.epoch_end else epoch
            lines += log.data_bound_lines(judged, level)
            if costs and (crowded := findings.crowded_out(costs, now.budget)):
                blame = findings.other_programs(crowded, self.voice)
                lines.append(Line(level, f"{findings.cores(costs, now.budget)} So {blame}"))
        if self._policy == "classic":
            lines += [Line(INFO, note) for note in now.notes]
        elif not actions and costs:
            verdict = explain.judge(costs, now.budget, now.bounds, True, self.voice)
            lines.append(Line(level, f"No change. {verdict.text}"))
        lines += log.change_lines(actions, epoch.ops, level, self.voice)
        return self._said(lines) + ([] if actions else self._advice(now))

    def meanwhile(self, epoch: Window, situation: Callable[[], Situation]) -> list[Line]:
        """Inside an epoch, which may never end, when nothing has changed."""
        now_s = epoch.start_s + epoch.duration_s
        if not self.voice.brief or self._advised or now_s < self._looked_s + _LOST_S:
            return []
        self._looked_s = now_s
        return self._advice(situation())

    def gave_way(self, actions: list[Action], ops: Sequence[OpWindow]) -> list[Line]:
        return self._said(log.change_lines(actions, ops, INFO, self.voice))

    def finished(self, now: Situation) -> list[Line]:
        final = log.final_lines(now.ops, self.voice) if now.ops else []
        return self._said([Line(INFO, "AutoTune finished"), *final]) + self._advice(now)

    def explain(self, now: Situation, tuning: bool) -> str:
        if now.costs is None:
            return explain.NO_EVIDENCE
        return explain.explain(now.costs, now.ops, now.budget, now.bounds, tuning, self.voice)

    def _said(self, lines: list[Line]) -> list[Line]:
        return [Line(DEBUG, line.text) for line in lines] if self.voice.brief else lines

    def _advice(self, now: Situation) -> list[Line]:
        """The one warning for a user who did not ask for the log: what tuning cannot cure."""
        costs, run = now.costs, now.run
        if not self.voice.brief or self._advised or costs is None or run is None:
            return []
        steady = costs.window.start_s > run.start_s and costs.window.steps >= _STEADY_STEPS
        if not steady or run.trainer_wait_s < _LOST_S or costs.waited < _LOST_SHARE:
            return []
        found = diagnose(costs, now.budget, sizing.plan(costs, now.budget, now.bounds), True, self.voice)
        if found is None or found.advice is None:
            return []
        self._advised = True
        owner = "loader" if self.voice.loader else "iterator"
        text = f"{explain.DATA_BOUND}: {found.advice} The {owner}'s explain() has the figures."
        return [Line(WARNING, text, final=True)]
