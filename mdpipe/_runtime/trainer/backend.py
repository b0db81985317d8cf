"""What every back end does: run a plan from a cursor, and hand over its rows in order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mdpipe._metrics.stats import Stats
from mdpipe._ops.op import Op
from mdpipe._plan.errors import Failure
from mdpipe._runtime.messages import Lost
from mdpipe._schedule.op_run import End
from mdpipe._schedule.resume import Cursor, Notice, RunId

OnNotices = Callable[[list[Notice]], None]


class Rows(NamedTuple):
    names: tuple[str, ...]  # none: bad rows that wait for a replacement
    rows: int
    values: Iterator[tuple[Any, ...]]  # the caller's to keep and to change


class Backend(ABC):
    deadline: float | None = None  # on the monotonic clock: past it, `receive` may raise Overdue

    @abstractmethod
    def start(self, cursor: Cursor, stop_epoch: int | None) -> None:
        """Drop whatever was prefetched, and go on from the cursor."""

    @abstractmethod
    def receive(self, on_notices: OnNotices) -> Rows | End | Failure | Lost:
        """Wait for what comes next. Notices come before the rows that they explain."""

    @abstractmethod
    def supply(self, run: RunId, items: list[Any]) -> None:
        """Answer a source that asked for indices."""

    @abstractmethod
    def reship(self, ops: Sequence[Op]) -> None:
        """Replace the ops and all workers. `start` must follow."""

    @abstractmethod
    def refresh(self) -> bool:
        """Take the ops and settings anew if they changed since the last call. Then `start` must follow."""

    @abstractmethod
    def end_epoch(self, epoch: int) -> None: ...

    @abstractmethod
    def resize(self, name: str, workers: int | None, depth: int | None, concurrency: int | None) -> None: ...

    @abstractmethod
    def stats(self) -> Stats:
        """After `close`, the last ones."""

    @abstractmethod
    def explain(self) -> str: ...

    @abstractmethod
    def recover(self, lost: Lost) -> None:
        """Make ready for `start` after a loss."""

    @abstractmethod
    def interrupt(self) -> None:
        """An exception cut a call short, so nothing can be trusted. A later `start` begins anew."""

    def wake(self) -> None:
        """From another thread: make a call that is waiting fail."""
        self.interrupt()

    @abstractmethod
    def close(self) -> None: ...
