"""Which windows say something about the steady state: not warm-up, a resize, an epoch's start or a pause."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from mdpipe._metrics.window import OpWindow, Window, merge
from mdpipe._tune import gauges
from mdpipe._tune.actions import CONCURRENCY, DEPTH, WORKERS, Key, Settings
from mdpipe._tune.footprint import Footprints

_MAX_SAMPLES = 256
_KEPT_S = 6.0
_KEPT_STEPS = 48
_LONG_EPOCH_SAMPLES = 4
_PAUSE_FACTOR = 4.0
_PAUSE_S = 0.15
_AWAY_S, _AWAY_SAMPLES = 1.0, 4
_WARM_UP_S = 0.03


@dataclass(frozen=True)
class Evidence:
    """Recent samples under one configuration. A sample is a run of windows that ends with a step."""

    samples: tuple[Window, ...] = ()
    settings: Settings | None = None
    run: Window | None = None  # every window so far, as one
    partial: Window | None = None
    unsettled: bool = True  # the next sample is a transient
    settled_s: float = 0.0  # until then, chunks that began under other settings may finish
    epoch_samples: int = 0
    footprints: Footprints = field(default_factory=Footprints)

    def add(self, window: Window, whole_epoch: bool = False) -> Evidence:
        """With one more window. Old samples age out, later where the `whole_epoch` is to be judged."""
        settings = settings_of(window)
        now = self if settings == self.settings else self.restarted(settings)
        run = merge([self.run, window]) if self.run else window
        now = replace(now, run=run, footprints=self.footprints.add(window))
        warming = any(op.starting or _warms_up(op, whole) for op, whole in zip(window.ops, run.ops))
        if warming or window.start_s + window.duration_s < now.settled_s:
            return replace(now, partial=None, unsettled=True, epoch_samples=now.epoch_samples + 1)
        sample = merge([now.partial, window]) if now.partial else window
        if not sample.steps:
            between_epochs = not now.epoch_samples and gauges.wait_share(window) < 0.5
            now = replace(now, partial=None if between_epochs else sample)
        else:
            samples = now.samples if now.unsettled else (*now.samples[1 - _MAX_SAMPLES :], sample)
            samples = samples if whole_epoch else _recent(samples)
            count = now.epoch_samples + 1
            now = replace(now, samples=samples, partial=None, unsettled=False, epoch_samples=count)
        if window.epoch_end:
            # Short epochs are mostly boundary, so there the boundary is the steady state.
            unsettled = now.unsettled or now.epoch_samples >= _LONG_EPOCH_SAMPLES
            now = replace(now, partial=None, unsettled=unsettled, epoch_samples=0)
        return now

    def restarted(self, settings: Settings) -> Evidence:
        chunk_s = [gauges.ratio(op.busy_s, op.chunks) for each in self.samples[-3:] for op in each.ops]
        end_s = self.run.start_s + self.run.duration_s if self.run else 0.0
        settled_s = end_s + 1.5 * max(chunk_s, default=0.0)
        return replace(self, samples=(), settings=settings, partial=None, unsettled=True, settled_s=settled_s)

    def steady(self) -> list[Window]:
        """The samples, without those in which the trainer went away to validate, save or compile."""
        # Just after a move, a pause can be most of the evidence. A trainer that is slow shows it repeatedly.
        samples = [sample for sample in self.samples if _trainer_s(sample) < _AWAY_S]
        if len(self.samples) - len(samples) >= _AWAY_SAMPLES:
            samples = list(self.samples)
        usual_s, left = 0.0, sum(sample.steps for sample in samples) / 2
        for sample in sorted(samples, key=lambda sample: _trainer_s(sample) / sample.steps):
            usual_s, left = _trainer_s(sample) / sample.steps, left - sample.steps
            if left <= 0:
                break
        return [
            sample
            for sample in samples
            if _trainer_s(sample) <= usual_s * (sample.steps + _PAUSE_FACTOR) + _PAUSE_S
        ]


def settings_of(window: Window) -> Settings:
    settings: Settings = {}
    for op in window.ops:
        settings[Key(op.name, WORKERS)], settings[Key(op.name, DEPTH)] = op.workers, op.depth
        if op.may_overlap:
            settings[Key(op.name, CONCURRENCY)] = op.concurrency
    return settings


def _warms_up(op: OpWindow, run: OpWindow) -> bool:
    """Whether workers' first chunks took long enough to hold the pipeline up."""
    warm_row_s = gauges.ratio(run.busy_s - run.cold_busy_s, run.rows - run.cold_rows)
    return op.cold_busy_s > 2 * op.cold_rows * warm_row_s + _WARM_UP_S * op.cold_chunks


def _trainer_s(sample: Window) -> float:
    return sample.duration_s - sample.trainer_wait_s


def _recent(samples: tuple[Window, ...]) -> tuple[Window, ...]:
    seconds, steps = 0.0, 0
    for count, sample in enumerate(reversed(samples), 1):
        seconds, steps = seconds + sample.duration_s, steps + sample.steps
        if seconds >= _KEPT_S and steps >= _KEPT_STEPS:
            return samples[-count:]
    return samples
