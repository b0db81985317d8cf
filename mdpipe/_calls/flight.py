"""Many calls in flight at once, on threads or on the event loop.

Each lane takes the next call that nobody has begun, so the calls that were made are always the first ones.
The worker's own thread only ticks: it tells the supervisor that it is alive, and watches each call's age.
If it stops ticking, the supervisor kills the worker, as it would for a single stuck row.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import itertools
import logging
import operator
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mdpipe._calls.coroutines import wait_for
from mdpipe._calls.retrying import Retrying
from mdpipe._seeding import epochs
from mdpipe._seeding.draws import coroutine_row, current
from mdpipe._seeding.generators import seed_opencv

_TICK_S = 0.05
_MAX_GAP_S = 0.3  # between two ticks: a longer one means that the process did not run
_SCALARS = {int, float, bool, type(None), *(np.dtype(code).type for code in "?bBhHiIlLefd")}
_UNMADE: Any = object()


Call = tuple[Sequence[Any], int, int]
"""The arguments, the row's key, and its index in its source."""


class Failed(NamedTuple):
    """In place of a call's result."""

    error: BaseException | None  # None: it timed out
    stack: str = ""


@dataclass(frozen=True)
class Limits:
    lanes: int
    deadline: float  # no call begins after it, nor once the answers hold `max_bytes`
    max_bytes: int
    stops_at_error: bool
    timeout_s: float | None
    warning_s: float


def _snapshot(value: Any) -> tuple[Any, int]:
    """A copy, since the function may fill the same buffer again, and roughly its bytes."""
    if type(value) in _SCALARS:
        return value, 8
    if type(value) in (bytes, str):
        return value, len(value)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy(), value.nbytes
    if type(value) in (tuple, list, dict):
        parts = [_snapshot(each) for each in (value.values() if type(value) is dict else value)]
        copies = [part for part, _ in parts]
        whole = dict(zip(value, copies)) if type(value) is dict else type(value)(copies)
        return whole, sum(size for _, size in parts)
    size = getattr(value, "nbytes", 0)
    try:
        value = copy.deepcopy(value)
    except Exception:  # then it cannot be pickled either, and that error names it better
        pass
    return value, size if type(size) is int else 0


class _Threads:
    """They stay between tasks, and so do the connections that they keep."""

    def __init__(self) -> None:
        self.count = 0
        self.work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def resize(self, wanted: int, most: int) -> None:
        for _ in range(self.count - most):
            self.work.put(None)
            self.count -= 1
        while self.count < wanted:
            settings = contextvars.copy_context(), np.geterr()  # a new thread would start from the defaults
            try:
                threading.Thread(target=settings[0].run, args=(self._serve, settings[1]), daemon=True).start()
            except RuntimeError:  # the limit on processes counts threads
                return
            self.count += 1

    def _serve(self, errors: Any) -> None:
        np.seterr(**errors)
        while (work := self.work.get()) is not None:
            work()
            del work


_threads = _Threads()
os.register_at_fork(after_in_child=_threads.__init__)  # type: ignore[misc]


class Flight:
    def __init__(
        self, op: str, calls: Sequence[Call], retrying: Retrying, limits: Limits, beat: Callable[[int], None]
    ) -> None:
        """`beat` gets the row of the oldest call at each tick."""
        self.in_flight_s = 0.0  # the sum of the calls' durations
        self.left_a_thread = False  # in a call that timed out
        self._op = op
        self._calls = calls
        self._retrying = retrying
        self._limits = limits
        self._beat = beat
        self._answers = [_UNMADE] * len(calls)
        self._unbegun = enumerate(calls)  # shared by the lanes; taking its next item is atomic
        self._running: dict[int, tuple[float, Any]] = {}  # by call: the clock at its start, and its lane
        self._warnings: dict[int, int] = {}
        self._room = limits.max_bytes
        self._stopped = False
        self._clock = 0.0  # stands still while the job is suspended
        self._ticked = time.monotonic()

    def _finish(self, number: int, began: float, answer: Any) -> bool:
        """Whether the lane goes on. It does not if its call was given up, or a limit is reached."""
        if type(answer) not in _SCALARS:
            answer, size = (answer, 0) if type(answer) is Failed else _snapshot(answer)
            self._room -= size
            if self._room <= 0 or (type(answer) is Failed and self._limits.stops_at_error):
                self._stopped = True
        if self._running.pop(number, None) is None:
            return False
        self._answers[number] = answer
        self.in_flight_s += time.monotonic() - began
        return not self._stopped

    def _tick(self, stack_of: Callable[[Any], str]) -> list[Any]:
        """The lanes whose calls have timed out."""
        now, limits = time.monotonic(), self._limits
        self._clock, self._ticked = self._clock + min(now - self._ticked, _MAX_GAP_S), now
        self._stopped |= now > limits.deadline
        given_up = []
        for place, (number, (since, lane)) in enumerate(self._running.copy().items()):  # the oldest first
            age_s, (_, _, row) = self._clock - since - _TICK_S, self._calls[number]
            if not place:
                self._beat(row)
            if limits.timeout_s is not None and age_s > limits.timeout_s:
                stack = stack_of(lane)
                if self._running.pop(number, None) is not None:
                    self._answers[number] = Failed(None, stack)
                    given_up.append(lane)
            elif not place and age_s > limits.warning_s * (self._warnings.get(number, 0) + 1):
                self._warnings[number] = self._warnings.get(number, 0) + 1
                text = f"{self._op} has been on row {row} for {age_s:.0f} s, in pid {os.getpid()}"
                logging.getLogger("mdpipe").warning("%s:\n%s", text, stack_of(lane))
            else:
                break
        return given_up

    def _made(self) -> list[Any]:
        return list(itertools.takewhile(partial(operator.is_not, _UNMADE), self._answers))

    def on_threads(self, function: Callable[..., Any]) -> list[Any]:
        """The answers to the first calls: each is a result, or `Failed`."""
        ended: queue.SimpleQueue[int] = queue.SimpleQueue()
        retrying, seeds_opencv, epoch = self._retrying, "cv2" in sys.modules, epochs.running.get()

        def lane() -> None:
            # Hundreds of threads leave no cache warm, so each line here costs many times what it would.
            ident, cell, running = threading.get_ident(), current.row, self._running
            epochs.running.set(epoch)
            for number, (values, key, _) in self._unbegun:
                began, running[number] = time.monotonic(), (self._clock, ident)
                try:
                    if seeds_opencv:  # each thread has a generator of its own
                        seed_opencv(key)
                    if retrying.retries:
                        answer = retrying.call(function, values, key, partial(seed_opencv, key))
                    else:
                        cell[:] = key, None
                        answer = function(*values)
                except BaseException as error:
                    answer = Failed(error)
                if not self._finish(number, began, answer):
                    break
            ended.put(ident)

        _threads.resize(min(self._limits.lanes, len(self._calls)), self._limits.lanes)
        lanes = min(_threads.count, len(self._calls))
        for _ in range(lanes):
            _threads.work.put(lane)
        given_up: set[int] = set()
        while lanes:
            with contextlib.suppress(queue.Empty):
                lanes -= ended.get(timeout=_TICK_S) not in given_up
            if time.monotonic() >= self._ticked + _TICK_S and (stuck := self._tick(_thread_stack)):
                given_up.update(stuck)
                lanes -= len(stuck)
                _threads.count -= len(stuck)
                self.left_a_thread = True
        return self._made()

    def on_loop(self, function: Callable[..., Any]) -> list[Any]:
        import asyncio

        retrying = self._retrying

        async def lane() -> None:
            task, running = asyncio.current_task(), self._running
            for number, (values, key, _) in self._unbegun:
                began, running[number] = time.monotonic(), (self._clock, task)
                try:
                    if retrying.retries:
                        answer = await retrying.call_async(function, values, key, None)
                    else:
                        coroutine_row.set([key, None])
                        answer = await function(*values)
                except BaseException as error:
                    answer = Failed(error)
                if not self._finish(number, began, answer):
                    break

        async def run() -> None:
            lanes = {asyncio.ensure_future(lane()) for _ in range(min(self._limits.lanes, len(self._calls)))}
            ended = asyncio.gather(*lanes, return_exceptions=True)
            while not (await asyncio.wait([ended], timeout=_TICK_S))[0]:
                for each in self._tick(_task_stack):
                    each.cancel()
                if not self._running:  # all that is left has been given up, and is slow to be cancelled
                    return

        wait_for(run())
        return self._made()


def _thread_stack(ident: int) -> str:
    frame = sys._current_frames().get(ident)
    return "".join(traceback.format_stack(frame)).rstrip() if frame else ""


def _task_stack(task: Any) -> str:
    frames, coroutine = [], task.get_coro()
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return "".join(traceback.StackSummary.extract(iter(frames)).format()).rstrip()
