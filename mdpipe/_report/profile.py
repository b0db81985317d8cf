"""A profile as plain data, and how it is kept small."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from mdpipe._metrics.window import OpWindow, Verdict, Window, merge
from mdpipe._tune.actions import CONCURRENCY, DEPTH, WORKERS

_CHANGE_WEIGHT = 8  # samples with different settings are merged only when others span this much more


@dataclass(frozen=True)
class Sample:
    """A window on the profile's clock. A merged one may span a gap, so its end is stored apart."""

    end_s: float
    window: Window


@dataclass(frozen=True)
class Decision:
    time_s: float
    epoch: int
    op: str
    setting: str
    old: int
    new: int
    reason: str


@dataclass(frozen=True)
class PipelineProfile:
    """Iterators of the same dataset that ran one after another count as one pipeline."""

    captions: dict[str, str]  # by op name, sources first
    policy: str | None  # None: AutoTune was off
    samples: tuple[Sample, ...]
    decisions: tuple[Decision, ...] = ()
    decisions_dropped: int = 0
    verdict: Verdict | None = None
    runs: int = 1
    loader: bool = False  # it served a DataLoader

    def whole(self) -> Window:
        return merge([sample.window for sample in self.samples])

    def final_ops(self) -> tuple[OpWindow, ...]:
        """The ops with the settings that they ended with."""
        last = self.samples[-1]
        changed = {}
        for decision in self.decisions:
            if decision.time_s >= last.end_s:  # made as the last window closed, so no window shows it
                changed[decision.op, decision.setting] = decision.new
        return tuple(
            replace(
                op,
                workers=changed.get((op.name, WORKERS), op.workers),
                depth=changed.get((op.name, DEPTH), op.depth),
                concurrency=changed.get((op.name, CONCURRENCY), op.concurrency),
            )
            for op in last.window.ops
        )


@dataclass(frozen=True)
class Profile:
    started: str  # ISO 8601
    mdpipe_version: str
    pipelines: tuple[PipelineProfile, ...]
    rank: int | None = None  # None: the only one
    pipelines_dropped: int = 0


def joined(samples: Sequence[Sample]) -> Sample:
    """Neighbouring samples as one. Memory keeps its peak."""
    windows = [sample.window for sample in samples]
    peak = max(windows, key=lambda window: sum(op.ring_bytes for op in window.ops))
    window = merge(windows)
    ops = tuple(replace(op, ring_bytes=then.ring_bytes) for op, then in zip(window.ops, peak.ops))
    return Sample(samples[-1].end_s, replace(window, ops=ops))


def thinned(samples: Sequence[Sample], most: int) -> list[Sample]:
    """At most `most` samples with the same totals: the neighbours that span the least time are merged."""
    kept = list(samples)
    while len(kept) > most:
        costs = [_merge_cost(*pair) for pair in pairwise(kept)]
        wanted = min(len(kept) - most, 1 + len(kept) // 4)
        chosen: set[int] = set()
        for at in sorted(range(len(costs)), key=costs.__getitem__)[:wanted]:
            if at - 1 not in chosen and at + 1 not in chosen:
                chosen.add(at)
        kept = [
            joined(kept[at : at + 2]) if at in chosen else sample
            for at, sample in enumerate(kept)
            if at - 1 not in chosen
        ]
    return kept


def _merge_cost(first: Sample, second: Sample) -> float:
    changed = any(
        (one.workers, one.depth, one.concurrency) != (other.workers, other.depth, other.concurrency)
        for one, other in zip(first.window.ops, second.window.ops)
    )
    return (second.end_s - first.window.start_s) * (_CHANGE_WEIGHT if changed else 1)
