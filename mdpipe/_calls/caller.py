"""One task's calls of a function that has `concurrency` or `retries`, or is `async def`.

An op first lets `run_ahead` make many calls at once. It then goes through its rows in order, as it always
does, and `call` hands it each stored answer. So order, bad rows and errors need no code of their own.
"""

from __future__ import annotations

import itertools
import operator
import time
from collections.abc import Callable, Iterable, MutableSequence
from typing import Any

from mdpipe._calls.coroutines import wait_for
from mdpipe._calls.flight import Call, Failed, Flight, Limits
from mdpipe._calls.retrying import Retrying
from mdpipe._plan.errors import Fatal, Poisoned
from mdpipe._plan.plan import PlanNode
from mdpipe._plan.settings import Settings
from mdpipe._schedule.task import CallTotals, TaskSpec
from mdpipe._seeding.draws import current
from mdpipe._seeding.seeder import Seeder
from mdpipe._seeding.unseeded import unseeded
from mdpipe._seeding.watching import can_watch
from mdpipe._shm.segment import ROW_INDEX, ROW_KEY
from mdpipe._util.checks import is_async

_MAX_SPOILT_FLIGHTS = 2  # in a row. One alone may be a client library's jitter after an error
_key_of = operator.itemgetter(1)  # a Call
_beats = itertools.count(1)


class Caller:
    def __init__(
        self,
        node: PlanNode,
        settings: Settings,
        spec: TaskSpec,
        status: MutableSequence[int] | memoryview,
        passes: tuple[type[BaseException], ...],
    ) -> None:
        self.answers: dict[int, Any] = {}  # by the row's key: a result, or Failed
        self._node = node
        self._settings = settings
        self._spec = spec
        self._status = status
        self._retrying = Retrying(node.calls.retries, (Fatal, *passes))
        self._overlaps = spec.concurrency > 1 and not spec.row_by_row
        self._calls = 0
        self._in_flight_s = 0.0
        self._draws = self._left_a_thread = False

    def totals(self) -> CallTotals:
        retries = len(self._retrying.made)
        return CallTotals(self._calls, self._in_flight_s, retries, self._draws, self._left_a_thread)

    def run_ahead(
        self, function: Callable[..., Any], calls: Iterable[Call], seeder: Seeder | None, room_bytes: int
    ) -> None:
        """Make the first of these calls at once, if rows may overlap, and store their answers."""
        self.answers = {}
        if seeder is not None and (seeder.spoilt_flights >= _MAX_SPOILT_FLIGHTS or not can_watch()):
            self._overlaps, self._draws = False, True
        if not self._overlaps or not (chosen := self._distinct(calls)):
            return
        settings, spec = self._settings, self._spec
        stops = settings.error_mode == "return"
        limits = Limits(
            spec.concurrency, time.monotonic() + spec.max_s, max(room_bytes, 1), stops,
            settings.row_timeout_s, settings.stall_warning_s,
        )  # fmt: skip
        flight = Flight(self._node.name, chosen, self._retrying, limits, self._beat)
        _, first_key, first_row = chosen[0]
        watch = seeder and (seeder.watch(first_key), seeder.held_states())
        self._beat(first_row)
        try:
            answers = flight.on_loop(function) if is_async(function) else flight.on_threads(function)
        finally:
            drew = seeder and watch and (watch[0].end() or watch[1] != seeder.held_states())
        self._left_a_thread |= flight.left_a_thread
        if seeder is not None:
            seeder.spoilt_flights = seeder.spoilt_flights + 1 if drew else 0
        if drew:
            self._overlaps = False
            unseeded.warn_once(
                f"{self._node.name} draws from a random generator that its rows would share, so rows that "
                "do are run again one at a time. Drawing from mdpipe.rng() would let them overlap"
            )
        else:
            self.answers = dict(zip(map(_key_of, chosen), answers))
            self._calls += len(answers)
            self._in_flight_s += flight.in_flight_s

    def _distinct(self, calls: Iterable[Call]) -> list[Call]:
        """Up to the first that has no key of its own, is known to fail, or cannot be read."""
        chosen: dict[int, Call] = {}
        poison = self._spec.poison or ()
        try:
            for call in calls:
                if (key := _key_of(call)) in chosen or key in poison:
                    break
                chosen[key] = call
        except Exception:  # the op meets it again, on that row
            pass
        return list(chosen.values())

    def _beat(self, row: int) -> None:
        """A key that keeps changing shows the supervisor that the worker is watching its own rows."""
        self._status[ROW_KEY], self._status[ROW_INDEX] = next(_beats), row

    def call(self, function: Callable[..., Any], seeder: Seeder | None, *values: Any) -> Any:
        """The result for the row that the task has entered: its stored answer, or else a call made now."""
        key = current.row[0]
        if key in self.answers:
            if type(answer := self.answers.pop(key)) is not Failed:
                return answer
            if answer.error is not None:
                raise answer.error
            limit = f"the {self._settings.row_timeout_s:g} s of set_row_timeout"
            raise Poisoned(f"TimeoutError: no result within {limit}\n{answer.stack}")
        if seeder is not None:
            seeder.seed_opencv(key)  # for each call, as on a thread
        rewind = seeder.checkpoint(key) if seeder and self._node.calls.retries else None
        began = time.monotonic()
        try:
            if is_async(function):
                return wait_for(self._retrying.call_async(function, values, key, rewind))
            return self._retrying.call(function, values, key, rewind)
        finally:
            self._calls += 1
            self._in_flight_s += time.monotonic() - began
