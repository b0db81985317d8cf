"""Collecting a profile in the trainer, in bounded memory."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from logging import WARNING

from mdpipe._metrics import recorders
from mdpipe._metrics.window import Verdict, Window
from mdpipe._report import output
from mdpipe._report.profile import Decision, PipelineProfile, Profile, Sample, thinned
from mdpipe._runtime.log import log
from mdpipe._tune.actions import Action

MAX_SAMPLES = 400  # for each pipeline
MAX_DECISIONS = 2000  # beyond it, those from the middle of the run are dropped
MAX_PIPELINES = 16
SAVE_EVERY_S = 60.0


@dataclass
class _Track:
    captions: dict[str, str]
    policy: str | None
    loader: bool
    samples: list[Sample] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    decisions_dropped: int = 0
    verdict: Verdict | None = None
    runs: int = 0

    def add(self, end_s: float, window: Window, actions: Sequence[Action], verdict: Verdict | None) -> None:
        start_s = max(end_s - window.duration_s, self.samples[-1].end_s if self.samples else 0.0)
        end_s = max(end_s, start_s)
        self.samples.append(Sample(end_s, replace(window, start_s=start_s)))
        if len(self.samples) > MAX_SAMPLES:
            self.samples = thinned(self.samples, MAX_SAMPLES * 7 // 8)
        self.decisions += [Decision(end_s, window.epoch, **vars(action)) for action in actions]
        if (excess := len(self.decisions) - MAX_DECISIONS) > 0:
            del self.decisions[MAX_DECISIONS // 2 : MAX_DECISIONS // 2 + excess]
            self.decisions_dropped += excess
        self.verdict = verdict or self.verdict

    def was_read(self) -> bool:
        return any(sample.window.steps or sample.window.trainer_wait_s for sample in self.samples)

    def frozen(self) -> PipelineProfile:
        kept = tuple(self.samples), tuple(self.decisions), self.decisions_dropped
        return PipelineProfile(self.captions, self.policy, *kept, self.verdict, self.runs, self.loader)


@dataclass
class _RecordingFeed:
    recording: Recording
    track: _Track | None  # None: there are too many pipelines, or this one has ended

    def record(
        self, closed_s: float, window: Window, actions: Sequence[Action], verdict: Verdict | None
    ) -> None:
        if self.track is not None:
            with self.recording.lock:
                self.track.add(closed_s - self.recording.began_s, window, actions, verdict)
            self.recording.save_if_due()

    def close(self) -> None:
        self.track = None


class Recording:
    def __init__(self, samples_path: str, rank: int | None, version: str) -> None:
        self.lock = threading.RLock()  # pipelines may be read in several threads, or closed by the collector
        self.began_s = self._saved_s = time.monotonic()
        self._started = datetime.now().astimezone().isoformat(timespec="seconds")
        self._path, self._rank, self._version = samples_path, rank, version
        self._tracks: list[tuple[_Track, _RecordingFeed]] = []
        self._dropped = 0
        self._warned: set[str] = set()

    def attach(self, captions: dict[str, str], policy: str | None, loader: bool = False) -> recorders.Feed:
        with self.lock:
            if policy is not None:
                self._warn(
                    "AutoTune and the Profiler are both on: the profile covers a changing configuration"
                )
            for track, feed in self._tracks:
                if feed.track is None and (track.captions, track.policy) == (captions, policy):
                    break
            else:
                if len(self._tracks) == MAX_PIPELINES:
                    self._dropped += 1
                    self._warn(
                        f"A profile holds {MAX_PIPELINES} different pipelines; later ones are left out"
                    )
                    return _RecordingFeed(self, None)
                track, feed = _Track(captions, policy, loader), _RecordingFeed(self, None)
                self._tracks.append((track, feed))
            feed.track = track
            track.runs += 1
            return feed

    def snapshot(self) -> Profile:
        with self.lock:
            pipelines = tuple(track.frozen() for track, _ in self._tracks if track.was_read())
        return Profile(self._started, self._version, pipelines, self._rank, self._dropped)

    def save_if_due(self) -> None:
        with self.lock:
            if time.monotonic() < self._saved_s + SAVE_EVERY_S or self not in recorders.active:
                return
            self._saved_s = time.monotonic()
            try:
                output.write_samples(self.snapshot(), self._path)
            except OSError as error:
                self._warn(f"Cannot save the profile so far to {self._path}: {error.strerror}")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log(WARNING, text)
