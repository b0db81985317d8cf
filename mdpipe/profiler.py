"""Recording what pipelines do over time."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from logging import WARNING
from typing import Any

from mdpipe._metrics import recorders
from mdpipe._metrics.window import Window
from mdpipe._plan.files import write_atomically
from mdpipe._runtime.log import log

__all__ = ["Profiler"]


class Profiler:
    """Samples every pipeline that runs inside its `with` block, and writes the samples as JSON."""

    def __init__(self, output_path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(output_path)
        self._pipelines: dict[int, list[dict[str, Any]]] = {}
        self._flushes: list[Callable[[], None]] = []

    def __enter__(self) -> Profiler:
        recorders.active += (self,)
        return self

    def __exit__(self, *exception: object) -> None:
        recorders.active = tuple(each for each in recorders.active if each is not self)
        for flush in self._flushes:
            flush()
        document = {"version": 1, "pipelines": [{"samples": each} for each in self._pipelines.values()]}
        write_atomically(self._path, json.dumps(document))

    def attach(self, tuned: bool, flush: Callable[[], None]) -> None:
        self._flushes.append(flush)
        if tuned:
            log(WARNING, "AutoTune and the Profiler are both on: the profile covers a changing configuration")

    def record(self, pipeline: int, tuned: bool, window: Window, actions: Sequence[Any]) -> None:
        sample = asdict(window) | {"actions": [asdict(action) for action in actions]}
        self._pipelines.setdefault(pipeline, []).append(sample)
