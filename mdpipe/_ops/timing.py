"""Timing the parts of a map apart, for `explain` and the profiler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from mdpipe._ops.context import TaskContext
from mdpipe._util.checks import is_async

_CHEAP_PART_S = 30e-6  # for a row; timing a call costs about half a microsecond
_CHEAP_TASKS = 32  # of so many tasks with cheap rows, one is timed


def distinct(names: Sequence[str]) -> tuple[str, ...]:
    """Names that occur twice, as "<lambda>" does, get their place in the list."""
    counts = Counter(names)
    return tuple(f"{name} #{at}" if counts[name] > 1 else name for at, name in enumerate(names, 1))


class PartTimer:
    """Chooses the tasks to time. Every part of such a task is timed, so their ratios are fair."""

    def __init__(self, parts: int) -> None:
        self._parts = parts
        self._untimed = 0  # tasks to let pass

    @contextmanager
    def sampling(self, task: TaskContext) -> Iterator[None]:
        """In a task that is timed, `task.function_s` has an entry for each part. Otherwise it is empty."""
        if self._parts < 2 or self._untimed:
            self._untimed = max(0, self._untimed - 1)
            yield
            return
        task.function_s = [0.0] * self._parts
        yield
        if sum(task.function_s) < _CHEAP_PART_S * self._parts * task.units:
            self._untimed = _CHEAP_TASKS - 1


def timed(task: TaskContext, functions: Sequence[Any], first_part: int = 0) -> Sequence[Any]:
    """These functions, which add their time to `task.function_s` if the task is timed."""
    if not task.function_s:
        return functions
    return [_timed(each, task.function_s, part) for part, each in enumerate(functions, first_part)]


def _timed(function: Callable[..., Any], seconds: list[float], part: int) -> Callable[..., Any]:
    def call(*values: Any) -> Any:
        began = perf_counter()
        try:
            return function(*values)
        finally:
            took = perf_counter() - began  # first, so that no other thread runs inside the addition
            seconds[part] += took

    async def call_async(*values: Any) -> Any:
        began = perf_counter()
        try:
            return await function(*values)
        finally:
            seconds[part] += perf_counter() - began

    return call_async if is_async(function) else call
