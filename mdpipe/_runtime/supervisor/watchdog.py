"""Workers that die or stall: what is redone, which row is to blame, and what the user is told."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from mdpipe._plan.errors import Failure
from mdpipe._plan.settings import Settings
from mdpipe._runtime.processes import STACK_SIGNAL
from mdpipe._runtime.supervisor.pool import Pool, Worker, send_signal
from mdpipe._schedule.stage import Task
from mdpipe._shm import segment

MAX_ROW_DEATHS = 3  # deaths on one row before it counts as bad
_MAX_TASK_DEATHS = 12  # where no row is to blame
_ABANDONED_GRACE_S = 2.0
_STACK_WAIT_S = 0.1
_MAX_GAP_S = 0.3  # between two checks: a longer one means that all the processes were suspended
_MAX_STACK_BYTES = 16 << 10
_CRASH = "Fatal Python error"  # how faulthandler begins
_CRASH_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL")


@dataclass
class _Output:
    """A pool's totals, and when it last gave a row."""

    rows: int
    chunks: int
    since: float
    warnings: int = 0


class Watchdog:
    def __init__(
        self, settings: Settings, segment_fd: int, stack_fd: int, warn: Callable[[str], None]
    ) -> None:
        self._settings = settings
        self._segment_fd = segment_fd
        self._stack_fd = stack_fd
        self._warn = warn
        self._asked: tuple[str, float] | None = None  # a warning that waits for its stack
        self._stack = ""  # as last read
        self._template_since: float | None = None
        self._template_warnings = 0
        self._checked = 0.0
        self._output: dict[Pool, _Output] = {}

    def _row_of(self, worker: Worker) -> tuple[int, int]:
        """The key and index of a worker's row. Key 0: built-in code was on a chunk that starts there."""
        key, index, _ = segment.read_status(self._segment_fd, worker.cell)
        return key, index

    def is_queued(self, worker: Worker) -> bool:
        """Whether it is in a shared process, and it is not its turn to run."""
        return bool(worker.group and segment.read_status(self._segment_fd, worker.cell)[segment.QUEUED])

    def post_mortem(self, worker: Worker, task: Task | None, exit_cause: str) -> tuple[int, Failure]:
        """The key of the row that a worker died on, or 0, and the failure if it comes to that."""
        node, (key, index) = worker.pool.node, self._row_of(worker)
        wanted = task is not None and not task.run.abandoned
        overlapped = task is not None and worker.pool.stage.concurrency > 1 and not task.row_by_row
        got_past = worker.timed_out and key != worker.seen_key  # the slow row ended just before the kill
        if overlapped or not wanted or got_past:
            key = 0
        cause = f"it kills every worker that runs it: the last ({worker.label}) {exit_cause}"
        if worker.timed_out:
            cause = (
                f"TimeoutError: no result within the {self._settings.row_timeout_s:g} s of set_row_timeout"
            )
        row = index if key or (wanted and node.traits.holds_files and not node.inputs) else None
        epoch = None if task is None else task.run.pass_id[0]
        stack = self._crash_stack() if exit_cause.endswith(_CRASH_SIGNALS) else ""
        return key, Failure(node.name, cause, row, epoch=epoch, traceback=stack)

    def _crash_stack(self) -> str:
        """The latest. It stays in the file, since another worker may have crashed at the same time."""
        start = max(0, os.fstat(self._stack_fd).st_size - _MAX_STACK_BYTES)
        text = os.pread(self._stack_fd, _MAX_STACK_BYTES, start).decode(errors="replace")
        if _CRASH not in text:
            return ""
        return text[text.rindex(_CRASH) :].partition("\nExtension modules")[0]

    def blame(self, worker: Worker, task: Task, key: int, failure: Failure) -> bool:
        """Prepare a dead worker's task to be redone. False if there is no point in that."""
        pool = worker.pool
        task.death_counts = death_counts = pool.death_counts if pool.rewinds else task.death_counts or {}
        death_counts[key] = death_counts.get(key, 0) + 1
        # Rows that wait are slow one at a time, so a task of those gets one more try as it is.
        task.row_by_row |= pool.stage.concurrency == 1 or sum(death_counts.values()) > 1
        if key and (worker.timed_out or death_counts[key] >= MAX_ROW_DEATHS):
            verdict = {key: f"{failure.cause}\n{failure.traceback}"}
            task.poison = (task.poison or {}) | verdict
            if pool.rewinds:
                pool.stage.poison = (pool.stage.poison or {}) | verdict
        return death_counts[key] < (MAX_ROW_DEATHS if worker.timed_out else _MAX_TASK_DEATHS)

    def check(self, workers: Collection[Worker], now: float, dismiss: Callable[[Worker], None]) -> None:
        self._discount_gap(workers, now)
        self._report(now)
        timeout_s, warning_s = self._settings.row_timeout_s, self._settings.stall_warning_s
        shortest = min(warning_s, timeout_s or warning_s, _ABANDONED_GRACE_S)
        for worker in list(workers):
            unborn = worker.pid is None and not worker.pool.node.remote
            if worker.needs_bytes or (worker.task is None and worker.ready) or unborn:
                worker.since = now
            if worker.leaving and now - worker.since > _ABANDONED_GRACE_S:
                worker.signal(signal.SIGKILL)
            if (
                worker.leaving
                or worker.channel is None
                or worker.timed_out
                or now - worker.since < shortest / 8
            ):
                continue
            if self.is_queued(worker):
                worker.since = now
                continue
            if worker.task is not None and worker.task.run.abandoned:
                if now - worker.since > _ABANDONED_GRACE_S:
                    dismiss(worker)
                continue
            key, index = self._row_of(worker)
            if key != worker.seen_key:
                worker.seen_key, worker.since, worker.warnings = key, now, 0
            stalled_s = now - worker.since
            if timeout_s is not None and stalled_s > timeout_s and worker.task is not None:
                worker.timed_out = True
                worker.signal(signal.SIGKILL)
            elif stalled_s > warning_s * (worker.warnings + 1) and self._asked is None:
                worker.warnings += 1
                doing = (
                    "starting" if not worker.ready else f"on row {index}" if key else f"on rows from {index}"
                )
                text = f"{worker.pool.node.name} has been {doing} for {stalled_s:.0f} s, in {worker.label}"
                self._ask(text, worker.pid, now)

    def _discount_gap(self, workers: Iterable[Worker], now: float) -> None:
        """Time in which the supervisor did not run is no evidence against a worker."""
        gap_s, self._checked = now - self._checked - _MAX_GAP_S, now
        if gap_s <= 0:
            return
        timed: list[Worker | _Output] = [*workers, *self._output.values()]
        for each in timed:
            each.since = min(now, each.since + gap_s)
        if self._template_since is not None:
            self._template_since = min(now, self._template_since + gap_s)

    def check_output(self, pools: Iterable[Pool], starved: bool, now: float) -> None:
        """Warn of an op that keeps finishing tasks and gives no row, while the trainer has none."""
        for pool in pools:
            counters, last = pool.counters, self._output.get(pool)
            if last is None or not starved or counters.rows != last.rows:
                self._output[pool] = _Output(counters.rows, counters.chunks, now)
            elif now - last.since > self._settings.stall_warning_s * (last.warnings + 1):
                last.warnings += 1
                if counters.chunks > last.chunks + pool.size:
                    self._warn(
                        f"{pool.node.name} has given no row for {now - last.since:.0f} s, though it keeps "
                        "working: it drops or holds all that it gets"
                    )
                last.chunks = counters.chunks

    def check_template(self, pid: int, awaited: bool, now: float) -> None:
        """Importing a user's module, or unpickling a user's object, can block too."""
        if not awaited or self._template_since is None:
            self._template_since, self._template_warnings = now if awaited else None, 0
            return
        stalled_s = now - self._template_since
        if stalled_s > self._settings.stall_warning_s * (self._template_warnings + 1) and self._asked is None:
            self._template_warnings += 1
            text = f"The process that loads the ops has started no worker for {stalled_s:.0f} s, in pid {pid}"
            self._ask(text, pid, now)

    def _ask(self, text: str, pid: int | None, now: float) -> None:
        if pid is None:  # it is remote, and no signal reaches it
            self._warn(text)
            return
        os.ftruncate(self._stack_fd, 0)
        send_signal(pid, STACK_SIGNAL)
        self._asked, self._stack = (text, now), ""

    def _report(self, now: float) -> None:
        if self._asked is None or now - self._asked[1] < _STACK_WAIT_S:
            return
        stack = os.pread(self._stack_fd, _MAX_STACK_BYTES, 0).decode(errors="replace").rstrip()
        whole, self._stack = stack and stack == self._stack, stack  # it may have been half written
        if whole or now - self._asked[1] > 20 * _STACK_WAIT_S:
            self._warn(
                f"{self._asked[0]}:\n{stack or 'It gave no stack: it is stopped, or blocked in the kernel.'}"
            )
            self._asked = None
