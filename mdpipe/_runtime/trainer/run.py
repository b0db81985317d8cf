"""A run of a plan on any back end. It keeps the cursor of the last row delivered, so it can rewind."""

from __future__ import annotations

import copy
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from logging import WARNING
from typing import Any, NoReturn, TypeVar

from mdpipe._metrics import recorders
from mdpipe._metrics.stats import BadRow, Stats
from mdpipe._ops.op import Op
from mdpipe._plan.errors import Failure, Overdue, PipelineError
from mdpipe._plan.plan import Plan
from mdpipe._runtime.log import log
from mdpipe._runtime.messages import Lost
from mdpipe._runtime.trainer.backend import Backend, OnNotices, Rows
from mdpipe._runtime.trainer.samplers import UserSamplers
from mdpipe._schedule.journal import Journal
from mdpipe._schedule.op_run import END, End
from mdpipe._schedule.resume import Cursor, IndexRequest, Notice, Records
from mdpipe._shm import objects

_MAX_LOSSES = 20  # rewinds with no row delivered between them
_MAX_BAD_ROWS = 10_000
_BAD_ROW_WARNINGS = 5
_TIMEOUT_SLICE_S = 0.25

_T = TypeVar("_T")


@dataclass(slots=True)
class Position:
    """How far a run has been delivered. Only `step` ever changes; any other move makes a new position.

    So a copy is whole whenever it is taken: from another thread, or in a signal handler.
    """

    seed: int
    epoch: int
    step: int  # rows delivered in this epoch
    origin: int  # the epoch in which stateful functions began
    journal: Journal | None  # None: the run cannot go back to its middle

    def cursor(self) -> Cursor:
        records = {} if self.journal is None else self.journal.advance(self.epoch, self.step).records
        return Cursor(self.seed, self.epoch, self.step, records)


class Run:
    def __init__(
        self, plan: Plan, backend: Backend, samplers: UserSamplers, seed: int, lookahead: bool
    ) -> None:
        """With `lookahead`, it prefetches into the next epoch."""
        self.plan = plan
        self.names: tuple[str, ...] = ()
        self.closed = False
        self._backend = backend
        self._lookahead = lookahead
        self._samplers = samplers
        self._stateful = any(node.traits.stateful for node in plan.stages)
        self._at = Position(seed, 0, 0, 0, self._journal({}))
        self._rows: Iterator[tuple[Any, ...]] = iter(())
        self._left = 0  # rows still in `_rows`
        self._stale = True  # the back end is not at the position
        self._backend_epoch = 0  # behind the position's only while a stateful pipeline is replayed
        self._timeout_left_s: float | None = None  # of the present call
        self._losses = 0
        self._error: PipelineError | None = None
        self._bad: dict[tuple[str, int | None, str | None], BadRow] = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()
        recorders.reporters.add(self)

    def _journal(self, records: Records) -> Journal | None:
        return Journal(self.plan.root, records) if self.plan.settings.ordered and not self._stateful else None

    @property
    def seed(self) -> int:
        return self._at.seed

    @property
    def epoch(self) -> int:
        return self._at.epoch

    @property
    def step(self) -> int:
        return self._at.step

    def next(self, timeout_s: float | None = None) -> tuple[Any, ...] | None:
        """The next row, or None at the end of an epoch. It raises Overdue, and loses nothing by that."""
        with self._lock:
            if not self._left:
                self._timeout_left_s = timeout_s
                if not self.guarded(self._fetch):
                    return None
            try:
                self._left -= 1
                row = next(self._rows)
            except BaseException as error:
                self._failed(error)
            self._at.step += 1
            return row

    def guarded(self, call: Callable[[], _T]) -> _T:
        """After Ctrl-C or any other interruption, the next call begins again from the cursor."""
        if os.getpid() != self._pid:
            raise RuntimeError("this iterator belongs to the parent process; make a new one after the fork")
        with self._lock:
            try:
                return call()
            except Overdue:
                raise
            except BaseException as error:
                self._failed(error)

    def _failed(self, error: BaseException) -> NoReturn:
        self._left, self._rows, self._stale = 0, iter(()), True
        if self.closed and self._error is None and isinstance(error, Exception):  # perhaps by another thread
            self._backend.interrupt()
            raise RuntimeError("this iterator is closed") from None
        if isinstance(error, objects.CannotLoad):
            text, cause = (
                f"Item {self.step} of epoch {self.epoch + 1} cannot be read: {error}",
                error.__cause__,
            )
            error = PipelineError(text, self.plan.stages[-1].name)
            error.__cause__ = cause
        if isinstance(error, PipelineError):
            self._error = copy.copy(error)  # its traceback would keep the caller's frames for ever
            self.close()
        else:
            self._backend.interrupt()
        if isinstance(error, StopIteration):  # from a sampler, say
            raise RuntimeError("StopIteration was raised before the end of the epoch") from error
        try:
            raise error
        finally:
            del error  # or a cycle through this frame would keep a dropped iterator's processes

    def _fetch(self) -> bool:
        holes = 0
        self._rows = iter(())
        while True:
            if self.closed:
                raise copy.copy(self._error) or RuntimeError("this iterator is closed")
            if self._stale:
                holes = 0
                if not self._rewind():
                    continue
                if self._left:
                    return True
            item = self._receive()
            if isinstance(item, Rows) and not item.names:
                holes += item.rows
            elif isinstance(item, Rows):
                self._queue_rows(item, holes)
                return True
            elif item is END and holes:
                return self._replace_last(holes) or self._fetch()
            elif item is END:
                self._end_epoch()
                return False

    def _queue_rows(self, item: Rows, holes: int) -> None:
        """Holes that no batch has filled come first, as copies of the next good row."""
        rows = item.values
        if holes:
            first = next(rows)
            rows = chain([copy.deepcopy(first) for _ in range(holes)], [first], rows)
        self.names, self._rows, self._left = item.names, rows, item.rows + holes
        self._losses = 0

    def _replace_last(self, holes: int) -> bool:
        """At the end of an epoch, the next good row is the epoch's first."""
        self._stale = True
        self._samplers.reset()
        self._start(Cursor(self.seed, self.epoch, 0, {}))
        while isinstance(item := self._receive(journal=False), Rows) and not item.names:
            pass
        if item is END:
            raise PipelineError("Every row of the epoch is bad, so none can replace the others")
        if isinstance(item, Rows):
            first = next(item.values)
            self._queue_rows(Rows(item.names, holes, (copy.deepcopy(first) for _ in range(holes))), 0)
        return isinstance(item, Rows)

    def _receive(self, journal: bool = True) -> Rows | End | None:
        """None: work was lost, and the back end must be rewound."""
        self._supply_indices()
        item = self._wait(lambda notices: self._take_notices(notices, journal))
        if isinstance(item, Failure):
            raise item.error() from original_error(item)
        if not isinstance(item, Lost):
            return item
        self._losses += 1
        if self._losses >= _MAX_LOSSES:
            raise item.failure.error()
        if not self.plan.settings.ordered and (self.step or self._stateful):
            cause = "a process died, and with ordered=False there is no position to go back to"
            raise replace(item.failure, cause=cause).error()
        self._stale = True
        self._backend.recover(item)
        return None

    def _wait(self, on_notices: OnNotices) -> Rows | End | Failure | Lost:
        """A timeout runs in short slices, so that time spent suspended, as by Ctrl-Z, does not count."""
        while self._timeout_left_s is not None:
            slice_s = min(self._timeout_left_s, _TIMEOUT_SLICE_S)
            self._backend.deadline = time.monotonic() + slice_s
            try:
                return self._backend.receive(on_notices)
            except Overdue:
                self._timeout_left_s -= slice_s
                if self._timeout_left_s <= 0:
                    raise
            finally:
                self._backend.deadline = None
        return self._backend.receive(on_notices)

    def _take_notices(self, notices: list[Notice], journal: bool) -> None:
        kept = []
        for notice in notices:
            if isinstance(notice, IndexRequest):
                self._samplers.waiting.append(notice)
            elif isinstance(notice, Failure):
                self._add_bad_row(notice)
            else:
                kept.append(notice)
        if journal and (own := self._at.journal) is not None:
            own.add(kept)
            if own.is_due() or self._samplers.waiting:
                self._advance()
        self._supply_indices()

    def _supply_indices(self) -> None:
        if self._samplers.waiting:
            asked, self._samplers.waiting = self._samplers.waiting, []
            for run, units in asked:
                _, (epoch, *_) = run
                if epoch > self._backend_epoch or not self._samplers.is_due(run, units, self.step):
                    self._samplers.waiting.append(IndexRequest(run, units))
                else:
                    self._backend.supply(run, self._samplers.answer(run, units))
                    if self.step and not self.plan.settings.ordered:
                        self._samplers.forget(run, units)

    def _add_bad_row(self, bad: Failure) -> None:
        key = bad.op, bad.row, bad.path
        if key not in self._bad and len(self._bad) < _MAX_BAD_ROWS:
            self._bad[key] = BadRow(*key, bad.cause)
            if len(self._bad) <= _BAD_ROW_WARNINGS:
                done = "skipped" if self.plan.settings.error_mode == "skip" else "replaced"
                more = "; stats().bad_rows lists any others" if len(self._bad) == _BAD_ROW_WARNINGS else ""
                log(WARNING, f"{bad.op} failed{bad.where()}, which is {done}: {bad.cause}{more}")

    def _advance(self) -> None:
        at = self._at
        if at.journal is not None:
            journal = at.journal.advance(at.epoch, at.step)
            self._at = replace(at, journal=journal)
            self._samplers.keep_only(journal.indices)

    def _start(self, cursor: Cursor) -> None:
        self._backend_epoch = cursor.epoch
        self._samplers.waiting = []
        self._backend.start(cursor, self.plan.epochs if self._lookahead else self.epoch + 1)

    def _rewind(self) -> bool:
        """False if more work was lost on the way."""
        if self.step and not self.plan.settings.ordered:
            raise RuntimeError(
                "this iterator was interrupted, and with ordered=False there is no position to go on from; "
                "set_epoch starts an epoch afresh"
            )
        cursor = self._at.cursor()
        self._at = replace(self._at, journal=self._journal(cursor.records))
        if not self._stateful:
            self._start(cursor)
            self._stale = False
            return True
        # A stateful function can be brought back only by giving it all of its rows again.
        self._start(Cursor(self.seed, self._at.origin, 0, {}))
        self._stale, passed = False, 0
        while self._backend_epoch < self.epoch or passed < self.step:
            item = self._receive()
            if item is None:
                return False
            if item is END:
                if self._backend_epoch == self.epoch:
                    raise PipelineError("The epoch is shorter than it was when its position was saved")
                self._backend.end_epoch(self._backend_epoch)
                self._backend_epoch += 1
            elif isinstance(item, Rows) and self._backend_epoch == self.epoch:
                skip, passed = self.step - passed, passed + item.rows
                if passed > self.step and item.names:
                    self._queue_rows(Rows(item.names, passed - self.step, islice(item.values, skip, None)), 0)
                elif passed > self.step:
                    raise PipelineError("A stateful pipeline cannot go on from between two replaced rows")
        return True

    def _end_epoch(self) -> None:
        self._backend.end_epoch(self.epoch)
        self._at = replace(self._at, epoch=self.epoch + 1, step=0)
        self._backend_epoch = self.epoch
        self._stale = not self._lookahead
        self._samplers.reset()
        self._losses = 0

    def position(self) -> Position:
        """The position after the last row delivered. It takes no lock, and is cheap until `cursor()`."""
        if not self.plan.settings.ordered:
            raise RuntimeError("an iterator with ordered=False has no position to save")
        at = self._at
        return Position(at.seed, at.epoch, at.step, at.origin, at.journal)

    def move_to(self, cursor: Cursor, origin: int) -> None:
        with self._lock:
            self._left, self._rows, self._stale = 0, iter(()), True
            self._at = Position(cursor.seed, cursor.epoch, cursor.step, origin, self._journal(cursor.records))
            self._samplers.reset()

    def reship(self, ops: Sequence[Op]) -> None:
        """Replace the ops and all workers. `move_to` must follow."""
        self.guarded(lambda: self._backend.reship(ops))

    def refresh(self) -> None:
        """At the start of an epoch: let the workers see the user's objects as they are now."""
        if self.guarded(self._backend.refresh):
            self.move_to(Cursor(self.seed, self.epoch, 0, {}), self._at.origin)

    def resize(self, name: str, workers: int | None, depth: int | None, concurrency: int | None) -> None:
        self.guarded(lambda: self._backend.resize(name, workers, depth, concurrency))

    def explain(self) -> str:
        return self.guarded(self._backend.explain)

    def stats(self) -> Stats:
        return replace(self.guarded(self._backend.stats), bad_rows=tuple(self._bad.values()))

    def flush_samples(self) -> None:
        # A thread that is waiting for a row keeps the lock; the profile then lacks only its last window.
        if not self.closed and os.getpid() == self._pid and self._lock.acquire(timeout=1):
            try:
                self.stats()  # any call brings the samples in
            except PipelineError:
                pass  # the next read raises it
            finally:
                self._lock.release()

    def close(self) -> None:
        if self.closed or os.getpid() != self._pid:
            return
        self.closed = True
        self._left, self._rows = 0, iter(())
        if self._lock.acquire(timeout=1):
            try:
                self._backend.close()
            finally:
                self._lock.release()
        else:  # another thread is waiting for a row
            self._backend.wake()


def original_error(failure: Failure) -> BaseException | None:
    try:
        error = None if failure.exception is None else objects.load(failure.exception)
    except Exception:
        return None
    return error if isinstance(error, BaseException) else None
