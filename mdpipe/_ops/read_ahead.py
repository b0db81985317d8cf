"""Reads that are started a few at a time, on threads, and whose results are wanted together."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

_THREADS = 32

_T = TypeVar("_T")


class Jobs(Generic[_T]):
    """A thread ends when no job is due. An executor's would outlive a pipeline that is dropped."""

    def __init__(self, jobs: Sequence[Callable[[], list[_T]]], threads: bool) -> None:
        self._jobs, self._uses_threads = jobs, threads
        self._results: list[_T] = []
        self._errors: dict[int, BaseException] = {}
        self._begun = self._due = self._threads = 0
        self._changed = threading.Condition()

    def start(self, share: float) -> None:
        """Let this share of the jobs begin."""
        with self._changed:
            due = min(len(self._jobs), int(share * len(self._jobs)) + 1)
            if self._uses_threads and due > self._due and not self._errors:
                new, self._due = due - self._due, due
                for _ in range(min(new, _THREADS - self._threads)):
                    threading.Thread(target=self._work, name="mdpipe-shuffle", daemon=True).start()
                    self._threads += 1

    def _work(self) -> None:
        while True:
            with self._changed:
                if self._begun >= self._due or self._errors:
                    self._threads -= 1
                    self._changed.notify_all()
                    return
                number, self._begun = self._begun, self._begun + 1
            try:
                self._results.extend(self._jobs[number]())
            except BaseException as error:
                self._errors[number] = error

    def results(self) -> list[_T]:
        """In any order. If jobs fail, the error is that of the first."""
        if not self._uses_threads or (len(self._jobs) == 1 and not self._due):
            return [each for job in self._jobs for each in job()]
        self.start(1)
        with self._changed:
            try:
                self._changed.wait_for(lambda: not self._threads)
            finally:
                self._due = 0  # after Ctrl-C, no more begin
        if self._errors:
            raise self._errors[min(self._errors)]
        results, self._results = self._results, []
        return results

    def abandon(self) -> None:
        """Wait for those that have begun."""
        with self._changed:
            self._due = 0
            self._changed.wait_for(lambda: not self._threads)
