"""Where running pipelines find the profilers that are on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from mdpipe._metrics.window import Window


class Recorder(Protocol):
    def attach(self, tuned: bool, flush: Callable[[], None]) -> None:
        """A pipeline has begun to report. After leaving `active`, call `flush` for its last samples."""

    def record(self, pipeline: int, tuned: bool, window: Window, actions: Sequence[Any]) -> None: ...


active: tuple[Recorder, ...] = ()
