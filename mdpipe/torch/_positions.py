"""How far an epoch has been delivered. A pipeline can always be started again from here."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler

from mdpipe._ops.seeding import global_generators_kept
from mdpipe._transport import objects
from mdpipe.torch._generators import Generators, States
from mdpipe.torch._parcels import Parcel
from mdpipe.torch._reading import Bookmark, Stream, has_state


def stateful_sampler(sampler: Any) -> Any:
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    return inner if has_state(inner) else None


class Indices:
    """The batches of indices of a map-style dataset, numbered as the sampler gives them."""

    def __init__(self, sampler: Any, batched: bool, generators: Generators) -> None:
        self.finished = False
        self.openings: list[States] = []  # the generators before the sampler's `iter`, and its first `next`
        self._sampler = sampler
        self._batched = batched
        self._generators = generators
        self._items: Iterator[Any] = iter(())
        self._holders: dict[str, Any] = {}
        self._drawn = 0
        self._waiting: dict[int, Any] = {}  # drawn, and not delivered
        self._states: dict[int, Any] = {}  # a stateful sampler's, after so many draws
        self._done = 0  # all below are delivered
        self._beyond: set[int] = set()  # delivered out of order

    @property
    def steps(self) -> int:
        return self._done + len(self._beyond)

    def attach(self, items: Iterator[Any]) -> None:
        self._items = items
        holders = {"sampler": stateful_sampler(self._sampler), "iterator": items}
        self._holders = {name: holder for name, holder in holders.items() if has_state(holder)}
        self._note_state()

    def _note_state(self) -> None:
        if self._holders:
            self._states[self._drawn] = {
                name: copy.deepcopy(h.state_dict()) for name, h in self._holders.items()
            }

    def draw(self) -> int | None:
        """The number of one more batch that is wanted, or None if the sampler has no more."""
        while True:
            if len(self.openings) == 1:
                with self._generators.recording(self.openings):
                    drawn = list(islice(self._items, 1))
            else:
                drawn = list(islice(self._items, 1))
            if not drawn:
                self._items = iter(())
                return None
            number, self._drawn = self._drawn, self._drawn + 1
            self._note_state()
            if number not in self._beyond:
                # A sampler may fill the same list again.
                self._waiting[number] = copy.copy(drawn[0]) if type(drawn[0]) is list else drawn[0]
                return number

    def take(self) -> tuple[int, Any]:
        """For reading in this process. The batch counts as delivered."""
        number = next(iter(self._waiting)) if self._waiting else self.draw()
        if number is None:
            raise StopIteration
        indices = self._waiting[number]
        self.deliver(Parcel(number))
        return number, indices

    def items(self) -> Iterator[tuple[int, Any]]:
        """For the pipeline: all that is not yet delivered, as values that the supervisor can read."""
        for number in list(self._waiting):
            yield self._wire(number)
        while (drawn := self.draw()) is not None:
            yield self._wire(drawn)

    def _wire(self, number: int) -> tuple[int, Any]:
        indices = self._waiting[number]
        if self._batched and not hasattr(indices, "__len__"):
            indices = self._waiting[number] = list(indices)
        plain = type(indices) is int or (type(indices) is list and set(map(type, indices)) <= {int})
        return number, indices if plain else objects.dump(indices)

    def deliver(self, parcel: Parcel) -> None:
        self._beyond.add(parcel.number)
        del self._waiting[parcel.number]
        while self._done in self._beyond and self._done < self._drawn:
            self._beyond.remove(self._done)
            self._states.pop(self._done, None)
            self._done += 1

    def save(self) -> dict[str, Any]:
        return {
            "batches": self._done,
            "beyond": sorted(self._beyond),
            "generators": [dict(each) for each in self.openings],
            "unread": self._generators.own_states() if len(self.openings) == 1 else None,
            "sampler": copy.deepcopy(self._states.get(self._done)),
        }

    def load(self, saved: dict[str, Any]) -> None:
        """Open the sampler as it was opened then, and bring it to its place."""
        self._done, self._beyond = saved["batches"], set(saved["beyond"])
        self.openings = list(saved["generators"])
        own = saved["sampler"]
        with global_generators_kept():
            self._generators.restore(self.openings[0])
            self._load_sampler(own)
            items: Any = iter(self._sampler)
            if own and "iterator" in own:
                items.load_state_dict(own["iterator"])
            self._generators.restore(self.openings[1] if len(self.openings) > 1 else saved["unread"])
            if own and length_of(self._sampler) == self._done:
                if list(islice(items, 1)):  # it had wound itself back, and this was the next epoch's
                    self._load_sampler(own)
                items = iter(())
            elif not own and sum(1 for _ in islice(items, self._done)) < self._done:
                raise ValueError(f"the state is after {self._done} batches, and the sampler gives fewer")
            self._drawn = self._done
            self.attach(items)
            if len(self.openings) > 1:
                self.draw()

    def _load_sampler(self, own: dict[str, Any] | None) -> None:
        if own and "sampler" in own:
            stateful_sampler(self._sampler).load_state_dict(copy.deepcopy(own["sampler"]))


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


class Streams:
    """The copies of an iterable dataset, which give a batch each in turn."""

    def __init__(self, workers: int) -> None:
        self.finished = False
        self.turn = 0
        self.here: Stream | None = None  # the only one, when it is read in this process
        self._marks = [Bookmark() for _ in range(workers)]

    @property
    def steps(self) -> int:
        return sum(mark.batches for mark in self._marks)

    def bookmarks(self) -> list[Bookmark]:
        if self.here is not None:
            return [Bookmark(self.steps, self.here.state() if self.steps else None, self.here.ended)]
        return [
            replace(
                mark,
                state=objects.load(mark.state) if type(mark.state) is bytes else copy.deepcopy(mark.state),
            )
            for mark in self._marks
        ]

    def items(self) -> Iterator[Any]:
        return iter(())

    def deliver(self, parcel: Parcel) -> None:
        self._marks[parcel.number] = Bookmark(
            self._marks[parcel.number].batches + 1, parcel.state, parcel.last
        )
        self.turn = (parcel.number + 1) % len(self._marks)

    def save(self) -> dict[str, Any]:
        return {"turn": self.turn, "workers": [vars(mark) for mark in self.bookmarks()]}

    def load(self, saved: dict[str, Any]) -> None:
        self.turn, self._marks = saved["turn"], [Bookmark(**mark) for mark in saved["workers"]]
