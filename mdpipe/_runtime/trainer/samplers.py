"""Indices that come from the trainer: a user's sampler runs there, where `set_epoch` can reach it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from mdpipe._schedule.resume import IndexRequest, ResumeRequest, RunId
from mdpipe._schedule.task import PassId

IndexSource = Callable[[PassId], Iterator[Any]]
"""Gives one pass's items. They cross the supervisor, so they must be plain Python values."""


class _Drawn:
    """What a sampler has given in one pass. A rewind must see the same items, random or not."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._kept: list[Any] = []
        self._first = 0  # the place of `_kept[0]` in the pass
        self._earlier: dict[int, Any] = {}  # rows that a buffer still holds

    def at(self, units: Sequence[int]) -> list[Any]:
        self._kept += islice(self._items, max(0, units[-1] + 1 - self._first - len(self._kept)))
        first, end = self._first, self._first + len(self._kept)
        return [self._earlier[u] if u < first else self._kept[u - first] for u in units if u < end]

    def keep_only(self, request: ResumeRequest) -> None:
        if request.start is None:
            return
        count = min(max(0, request.start - self._first), len(self._kept))
        wanted = [unit for unit in request.again if unit < self._first + count]
        self._earlier = dict(zip(wanted, self.at(wanted))) if wanted else {}
        del self._kept[:count]
        self._first += count


class UserSamplers:
    def __init__(self, samplers: dict[int, IndexSource]) -> None:
        """`samplers` goes by node number."""
        self.waiting: list[IndexRequest] = []  # asked for, and not yet due
        self._samplers = samplers
        self._passes: dict[RunId, _Drawn] = {}

    def is_due(self, run: RunId, units: Sequence[int], delivered: int) -> bool:
        """A source may have a `lead`: the most items, of one row each, to read ahead of the trainer."""
        node, _ = run
        lead = getattr(self._samplers[node], "lead", None)
        return lead is None or units[0] <= delivered + lead

    def answer(self, run: RunId, units: Sequence[int]) -> list[Any]:
        if run not in self._passes:
            node, pass_id = run
            self._passes[run] = _Drawn(self._samplers[node](pass_id))
        return self._passes[run].at(units)

    def keep_only(self, requests: dict[RunId, ResumeRequest]) -> None:
        """Drop what no rewind can ask for again."""
        for run in list(self._passes):
            node, pass_id = run
            if run in requests:
                self._passes[run].keep_only(requests[run])
            elif any(other == node and other_pass > pass_id for other, other_pass in requests):
                del self._passes[run]

    def forget(self, run: RunId, answered: Sequence[int]) -> None:
        """For a run that cannot rewind. A source asks for no more once it has had a short answer."""
        if self._passes[run].at(answered[-1:]):
            self._passes[run].keep_only(ResumeRequest((), answered[-1] + 1))
        else:
            del self._passes[run]

    def reset(self) -> None:
        self._passes.clear()
