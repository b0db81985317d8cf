"""What the tuner says, and when."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from logging import INFO, WARNING
from typing import NamedTuple

from mdpipe._metrics.window import Budget, OpWindow, Window
from mdpipe._tune import explain, log
from mdpipe._tune.actions import Action, Key, Line
from mdpipe._tune.costs import Costs
from mdpipe._tune.sizing import Bound


class Voice(NamedTuple):
    brief: bool = False  # the user gave some argument as "auto", and did not ask for AutoTune's log
    loader: bool = False  # the pipeline serves a DataLoader
    cluster: str | None = None  # the name of the place where remote ops run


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
        self._policy, self._cadence, self._voice = policy, cadence, voice
        self._warned = False

    def started(self) -> list[Line]:
        cadence = "epoch" if self._policy == "classic" else self._cadence
        return [Line(INFO, f"AutoTune started: policy {self._policy}, cadence {cadence}")]

    def observed(self, now: Situation, epoch: Window, actions: list[Action]) -> list[Line]:
        """After a change, or at the end of an epoch."""
        if now.run is None:
            return []
        lines = log.epoch_lines(epoch, now.run) if epoch.epoch_end else []
        costs, starved = now.costs, now.bottleneck == "data"
        gives_back = not starved if self._policy == "classic" else now.giving_back
        # A shortage is news when it is first seen or acted on; after that the pipeline is steady.
        level = WARNING if (actions and not gives_back) or (starved and not self._warned) else INFO
        if starved:
            self._warned = True
            judged = costs.window if costs and self._policy == "model" and not epoch.epoch_end else epoch
            lines += log.data_bound_lines(judged, level)
        if self._policy == "classic":
            lines += [Line(INFO, note) for note in now.notes]
        elif not actions and costs:
            reason = explain.verdict(costs, now.budget, now.bounds, tuning=True)
            lines.append(Line(level, f"No change. {reason}"))
        return lines + [log.change_line(action, level) for action in actions]

    def gave_way(self, actions: list[Action]) -> list[Line]:
        return [log.change_line(action, INFO) for action in actions]

    def finished(self, now: Situation) -> list[Line]:
        return [Line(INFO, "AutoTune finished"), *(log.final_lines(now.ops) if now.ops else [])]

    def explain(self, now: Situation, tuning: bool) -> str:
        if now.costs is None:
            return explain.NO_EVIDENCE
        return explain.explain(
            now.costs, now.budget, now.bounds, tuning, self._voice.cluster or "the cluster"
        )
