"""A measurement counts only if the machine was left to it."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from . import pages, usage

Result = TypeVar("Result")
_REPEATS, _MOST_WASTED_S = 15, 75
_LONGEST_WAIT_S = 2.0


class Disturbed(Exception):
    pass


class Referee:
    """Repeats disturbed measurements, a limited number of times in all, and then gives up."""

    def __init__(self, name: str, lenient: bool = False) -> None:
        self._name, self._lenient = name, lenient
        self.repeats, self._wasted_s = 0, 0.0
        self.accepted: list[usage.Disturbance] = []

    def undisturbed(self, measure: Callable[[], Result], undo: Callable[[], None] = lambda: None) -> Result:
        while True:
            began, watch = time.monotonic(), usage.Watch()
            result = measure()
            disturbance = watch.read()
            if self._lenient or not disturbance.too_much:
                self.accepted.append(disturbance)
                return result
            if self.repeats == _REPEATS or self._wasted_s > _MOST_WASTED_S:
                raise Disturbed(f"{disturbance}, and {self.repeats} measurements had been repeated already")
            self.repeats += 1
            print(f"{self._name}: {disturbance}; repeating ({self.repeats} of {_REPEATS})", flush=True)
            undo()
            _wait_for_quiet()
            self._wasted_s += time.monotonic() - began


def _wait_for_quiet() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while time.monotonic() < deadline:
        watch = usage.Watch()
        time.sleep(0.5)
        if not watch.read().too_much:
            return


def record(page: Path, section: str, text: str, watch: usage.Watch) -> bool:
    """Put a long measurement on its page, unless it was disturbed."""
    if (disturbance := watch.read()).too_much:
        print(f"`{section}` is NOT RECORDED in {page.name}: {disturbance}", flush=True)
        return False
    pages.rewrite(page, section, text)
    return True
