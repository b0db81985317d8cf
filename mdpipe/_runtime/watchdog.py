"""Workers that die or stall: what is redone, which row is to blame, and what the user is told."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterable

from mdpipe._plan.graph import Settings
from mdpipe._plan.stages import Task
from mdpipe._runtime.pool import Worker
from mdpipe._transport import segment

STACK_SIGNAL = signal.SIGUSR2
MAX_STRIKES = 3  # deaths on one row before it counts as bad
_MAX_TASK_DEATHS = 12  # where no row is to blame
_ABANDONED_GRACE_S = 2.0
_STACK_WAIT_S = 0.1
_MAX_STACK_BYTES = 16 << 10


class Watchdog:
    def __init__(
        self, settings: Settings, segment_fd: int, stack_fd: int, warn: Callable[[str], None]
    ) -> None:
        self._settings = settings
        self._segment_fd = segment_fd
        self._stack_fd = stack_fd
        self._warn = warn
        self._asked: tuple[str, float] | None = None  # a warning that waits for its stack

    def row_of(self, worker: Worker) -> tuple[int, int]:
        """The key and index of a worker's row. Key 0: built-in code was on a chunk that starts there."""
        key, index, _ = segment.read_seat(self._segment_fd, worker.seat)
        return key, index

    def cause(self, worker: Worker, exit_cause: str) -> str:
        if worker.timed_out:
            return f"TimeoutError: no result within the {self._settings.row_timeout_s:g} s of set_row_timeout"
        return f"it kills every worker that runs it: the last ({worker.label}) {exit_cause}"

    def blame(self, worker: Worker, task: Task, exit_cause: str) -> bool:
        """Prepare a dead worker's task to be redone. False if there is no point in that."""
        key, _ = self.row_of(worker)
        task.strikes = strikes = task.strikes or {}
        strikes[key] = strikes.get(key, 0) + 1
        task.careful = True
        if key and (worker.timed_out or strikes[key] >= MAX_STRIKES):
            task.poison = {**(task.poison or {}), key: self.cause(worker, exit_cause)}
        return strikes[key] < (MAX_STRIKES if worker.timed_out else _MAX_TASK_DEATHS)

    def check(self, workers: Iterable[Worker], now: float, dismiss: Callable[[Worker], None]) -> None:
        self._report(now)
        timeout_s, warning_s = self._settings.row_timeout_s, self._settings.stall_warning_s
        shortest = min(warning_s, timeout_s or warning_s, _ABANDONED_GRACE_S)
        for worker in list(workers):
            unborn = worker.pid is None and not worker.pool.node.remote
            if worker.needs_bytes or (worker.task is None and worker.ready) or unborn:
                worker.since = now
            if worker.leaving and now - worker.since > _ABANDONED_GRACE_S:
                worker.signal(signal.SIGKILL)
            if worker.leaving or worker.timed_out or now - worker.since < shortest / 8:
                continue
            if worker.task is not None and worker.task.stream.abandoned:
                if now - worker.since > _ABANDONED_GRACE_S:
                    dismiss(worker)
                continue
            key, index = self.row_of(worker)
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
                if worker.pid is None:  # it is remote, and no signal reaches it
                    self._warn(text)
                    continue
                os.ftruncate(self._stack_fd, 0)
                worker.signal(STACK_SIGNAL)
                self._asked = text, now

    def _report(self, now: float) -> None:
        if self._asked is None or now - self._asked[1] < _STACK_WAIT_S:
            return
        stack = os.pread(self._stack_fd, _MAX_STACK_BYTES, 0).decode(errors="replace").rstrip()
        if stack or now - self._asked[1] > 20 * _STACK_WAIT_S:
            self._warn(
                f"{self._asked[0]}:\n{stack or 'It gave no stack: it is stopped, or blocked in the kernel.'}"
            )
            self._asked = None
