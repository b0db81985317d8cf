"""Many calls in flight at once, on threads or on the event loop.

Each lane takes the next call that nobody has begun, so the calls that were made are always the first ones.
The worker's own thread only ticks: it tells the supervisor that it is alive, and watches each call's age.
If it stops ticking, the supervisor kills the worker, as it would for a single stuck row.
"""

from __future__ import annotations

import contextvars
import copy
import itertools
import logging
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mdpipe._calls.coroutines import wait_for
from mdpipe._calls.retrying import Retrying
from mdpipe._seeding.generators import seed_opencv

_TICK_S = 0.05
_MAX_GAP_S = 0.3  # between two ticks: a longer one means that the process did not run
_IMMUTABLE = (int, float, bool, type(None), np.number, np.bool_)


class Call(NamedTuple):
    values: Sequence[Any]
    key: int
    row: int  # its index in its source, for messages


class Answer(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    timed_out_at: str | None = None  # the stack of a call that was given up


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
    if isinstance(value, _IMMUTABLE):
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
        self._answers: list[Answer | None] = [None] * len(calls)
        self._numbers = itertools.count()
        self._running: dict[int, tuple[float, Any]] = {}  # by call: the clock at its start, and its lane
        self._warnings: dict[int, int] = {}
        self._room = limits.max_bytes
        self._clock = 0.0  # stands still while the job is suspended
        self._ticked = time.monotonic()

    def _take(self, lane: Any) -> Iterator[int]:
        while self._room > 0 and (number := next(self._numbers)) < len(self._calls):
            self._running[number] = self._clock, lane
            yield number

    def _finish(self, number: int, began: float, value: Any, error: BaseException | None) -> bool:
        """False if the call was given up meanwhile, and its lane with it."""
        value, size = _snapshot(value)
        if self._running.pop(number, None) is None:
            return False
        self._answers[number] = Answer(value, error)
        self._room -= size
        now = time.monotonic()
        self.in_flight_s += now - began
        if now > self._limits.deadline or (error is not None and self._limits.stops_at_error):
            self._room = -(2**62)
        return True

    def _tick(self, stack_of: Callable[[Any], str]) -> list[Any]:
        """The lanes whose calls have timed out."""
        now, limits = time.monotonic(), self._limits
        self._clock, self._ticked = self._clock + min(now - self._ticked, _MAX_GAP_S), now
        given_up = []
        for place, (number, (since, lane)) in enumerate(sorted(self._running.copy().items())):
            age_s, row = self._clock - since - _TICK_S, self._calls[number].row
            if not place:
                self._beat(row)
            if limits.timeout_s is not None and age_s > limits.timeout_s:
                stack = stack_of(lane)
                if self._running.pop(number, None) is not None:
                    self._answers[number] = Answer(timed_out_at=stack)
                    given_up.append(lane)
            elif not place and age_s > limits.warning_s * (self._warnings.get(number, 0) + 1):
                self._warnings[number] = self._warnings.get(number, 0) + 1
                text = f"{self._op} has been on row {row} for {age_s:.0f} s, in pid {os.getpid()}"
                logging.getLogger("mdpipe").warning("%s:\n%s", text, stack_of(lane))
        return given_up

    def _made(self) -> list[Answer]:
        return list(itertools.takewhile(lambda answer: answer is not None, self._answers))  # type: ignore[arg-type]

    def on_threads(self, function: Callable[..., Any]) -> list[Answer]:
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        call, seeds_opencv = self._retrying.call, "cv2" in sys.modules

        def lane() -> None:
            for number in self._take(threading.get_ident()):
                (values, key, _), began = self._calls[number], time.monotonic()
                rewind = (
                    (lambda key=key: seed_opencv(key)) if seeds_opencv else None
                )  # each thread has its own
                value = error = None
                try:
                    if rewind is not None:
                        rewind()
                    value = call(function, values, key, rewind)
                except BaseException as caught:
                    error = caught
                if not self._finish(number, began, value, error):
                    return
            ended.put(None)

        _threads.resize(min(self._limits.lanes, len(self._calls)), self._limits.lanes)
        lanes = min(_threads.count, len(self._calls))
        for _ in range(lanes):
            _threads.work.put(lane)
        while lanes:
            try:
                ended.get(timeout=_TICK_S)
                lanes -= 1
            except queue.Empty:
                pass
            if time.monotonic() >= self._ticked + _TICK_S and (given_up := self._tick(_thread_stack)):
                lanes -= len(given_up)
                _threads.count -= len(given_up)
                self.left_a_thread = True
        return self._made()

    def on_loop(self, function: Callable[..., Any]) -> list[Answer]:
        import asyncio

        async def lane() -> None:
            for number in self._take(asyncio.current_task()):
                (values, key, _), began = self._calls[number], time.monotonic()
                value = error = None
                try:
                    value = await self._retrying.call_async(function, values, key, None)
                except BaseException as caught:
                    error = caught
                if not self._finish(number, began, value, error):
                    return

        async def run() -> None:
            lanes = {asyncio.ensure_future(lane()) for _ in range(min(self._limits.lanes, len(self._calls)))}
            while lanes:
                _, lanes = await asyncio.wait(lanes, timeout=_TICK_S)
                for each in self._tick(_task_stack) if lanes else ():
                    each.cancel()
                    lanes.discard(each)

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
