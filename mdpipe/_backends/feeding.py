"""Indices that come from the trainer: a user's sampler runs there, where `set_epoch` can reach it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from mdpipe._plan.cursor import Place
from mdpipe._plan.work import PassId

Feed = Callable[[PassId], Iterator[Any]]
"""Gives one pass's items. They cross the supervisor, so they must be plain Python values."""


class _Drawn:
    """What a sampler has given in one pass. A rewind must see the same items, random or not."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._kept: list[Any] = []
        self._first = 0

    def at(self, units: Sequence[int]) -> list[Any]:
        self._kept += islice(self._items, max(0, units[-1] + 1 - self._first - len(self._kept)))
        end = self._first + len(self._kept)
        return [self._kept[unit - self._first] for unit in units if unit < end]

    def forget(self, below: int) -> None:
        count = min(max(0, below - self._first), len(self._kept))
        del self._kept[:count]
        self._first += count


class Feeder:
    def __init__(self, feeds: dict[int, Feed]) -> None:
        """`feeds` goes by node number."""
        self.waiting: list[tuple[Place, Sequence[int]]] = []  # asked for, in an epoch not yet begun
        self._feeds = feeds
        self._passes: dict[Place, _Drawn] = {}

    def __bool__(self) -> bool:
        return bool(self._feeds)

    def answer(self, place: Place, units: Sequence[int]) -> list[Any]:
        if place not in self._passes:
            self._passes[place] = _Drawn(self._feeds[place[0]](place[1]))
        return self._passes[place].at(units)

    def forget(self, lowest: dict[Place, int]) -> None:
        """Drop what no rewind can ask for again."""
        for place in list(self._passes):
            if place in lowest:
                self._passes[place].forget(lowest[place])
            elif any(number == place[0] and pass_id > place[1] for number, pass_id in lowest):
                del self._passes[place]

    def reset(self) -> None:
        self._passes.clear()
