"""Where running pipelines find the profilers that are on, and profilers the pipelines that are running."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakSet

from mdpipe._metrics.window import Verdict, Window


class Feed(Protocol):
    """Takes one pipeline's measurements to one recorder."""

    def record(
        self, closed_s: float, window: Window, actions: Sequence[Any], verdict: Verdict | None
    ) -> None:
        """`closed_s` is the window's end on the monotonic clock."""

    def close(self) -> None: ...


class Recorder(Protocol):
    def attach(self, captions: dict[str, str], policy: str | None, loader: bool = False) -> Feed:
        """A pipeline begins to report. See `PipelineProfile` for the arguments."""


class Reporter(Protocol):
    def flush_samples(self) -> None:
        """`active` has changed: close the window, and hand it to the recorders that were on."""


active: tuple[Recorder, ...] = ()
reporters: WeakSet[Reporter] = WeakSet()
