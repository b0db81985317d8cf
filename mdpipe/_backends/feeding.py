"""Indices that come from the trainer: a user's sampler runs there, where `set_epoch` can reach it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from mdpipe._plan.cursor import Demand, Place
from mdpipe._plan.work import PassId

Feed = Callable[[PassId], Iterator[Any]]
"""Gives one pass's items. They cross the supervisor, so they must be plain Python values."""


class _Drawn:
    """What a sampler has given in one pass. A rewind must see the same items, random or not."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._kept: list[Any] = []
        self._first = 0  # the place of the first of those
        self._earlier: dict[int, Any] = {}  # rows that a buffer still holds

    def at(self, units: Sequence[int]) -> list[Any]:
        self._kept += islice(self._items, max(0, units[-1] + 1 - self._first - len(self._kept)))
        first, end = self._first, self._first + len(self._kept)
        return [self._earlier[u] if u < first else self._kept[u - first] for u in units if u < end]

    def keep_only(self, demand: Demand) -> None:
        if demand.start is None:
            return
        count = min(max(0, demand.start - self._first), len(self._kept))
        wanted = [unit for unit in demand.want if unit < self._first + count]
        self._earlier = dict(zip(wanted, self.at(wanted))) if wanted else {}
        del self._kept[:count]
        self._first += count


class Feeder:
    def __init__(self, feeds: dict[int, Feed]) -> None:
        """`feeds` goes by node number."""
        self.waiting: list[tuple[Place, Sequence[int]]] = []  # asked for, and not yet due
        self._feeds = feeds
        self._passes: dict[Place, _Drawn] = {}

    def is_due(self, place: Place, units: Sequence[int], delivered: int) -> bool:
        """A feed with a `lead`, whose items each make one row, is read no further ahead of the trainer."""
        lead = getattr(self._feeds[place[0]], "lead", None)
        return lead is None or units[0] <= delivered + lead

    def answer(self, place: Place, units: Sequence[int]) -> list[Any]:
        if place not in self._passes:
            self._passes[place] = _Drawn(self._feeds[place[0]](place[1]))
        return self._passes[place].at(units)

    def keep_only(self, redoable: dict[Place, Demand]) -> None:
        """Drop what no rewind can ask for again."""
        for place in list(self._passes):
            if place in redoable:
                self._passes[place].keep_only(redoable[place])
            elif any(number == place[0] and pass_id > place[1] for number, pass_id in redoable):
                del self._passes[place]

    def forget(self, place: Place, answered: Sequence[int]) -> None:
        """For a run that cannot rewind. A source asks for no more once it has had a short answer."""
        if self._passes[place].at(answered[-1:]):
            self._passes[place].keep_only(Demand((), answered[-1] + 1))
        else:
            del self._passes[place]

    def reset(self) -> None:
        self._passes.clear()
