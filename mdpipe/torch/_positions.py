"""How far an epoch has been delivered. A pipeline can always be started again from here.

The core's cursor cannot stand in for this. It finds a row from a seed and a count, while torch's samplers and
datasets have states of their own, and it exists neither with `num_workers=0` nor with `in_order=False`.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from logging import WARNING
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from mdpipe._ops import replay
from mdpipe._ops.replay import has_state
from mdpipe._runtime.log import log
from mdpipe._seeding.seeder import global_generators_kept
from mdpipe._shm import objects
from mdpipe.torch._generators import Generators, States
from mdpipe.torch._reading import Bookmark, states_of
from mdpipe.torch._transport import BatchResult

_END = object()


def stateful_sampler(sampler: Any) -> Any:
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    return inner if has_state(inner) else None


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


class EpochSnapshot(NamedTuple):
    """All that a saved state needs of an epoch. Nothing in it is ever changed."""

    position: dict[str, Any]
    finished: bool
    seeds: dict[str, Any]
    # Empty, except while `next` runs a map-style dataset in this process: then its state from before that.
    dataset: tuple[Any, ...] = ()


class _SamplerAfter(NamedTuple):
    """The sampler after some number of batches."""

    states: dict[str, Any] | None
    digest: int


class SamplerPosition:
    """The batches of indices of a map-style dataset, numbered as the sampler gives them."""

    def __init__(self, sampler: Any, generators: Generators, batched: bool, skipped: int) -> None:
        """The first `skipped` batches count as delivered."""
        self.finished = False
        # The generators' states before the sampler's `iter`; once it has been read, also before that `next`.
        self.openings: list[States] = []
        self._sampler = sampler
        self._batched = batched
        self._skipped = skipped
        self._generators = generators
        self._items: Iterator[Any] = iter(())
        self._holders: dict[str, Any] = {}
        self._drawn = 0
        self._digest = 0  # of all that were drawn
        self._waiting: dict[int, Any] = {}  # drawn, and not delivered
        self._after: dict[int, _SamplerAfter] = {}
        self._done = 0  # every batch with a lower number is delivered
        self._beyond: set[int] = set()  # the numbers of later ones that were delivered out of order

    @property
    def steps(self) -> int:
        return self._done + len(self._beyond)

    def attach(self, items: Iterator[Any]) -> None:
        self._items = items
        holders = {"sampler": stateful_sampler(self._sampler), "iterator": items}
        self._holders = {name: holder for name, holder in holders.items() if has_state(holder)}
        self._record_sampler()

    def _record_sampler(self) -> None:
        self._after[self._drawn] = _SamplerAfter(states_of(self._holders), self._digest)

    def draw(self) -> int | None:
        """The number of one more batch that is wanted, or None if the sampler has no more."""
        while True:
            try:
                if len(self.openings) == 1:
                    with self._generators.recording(self.openings):
                        indices = next(self._items)
                else:
                    indices = next(self._items)
            except StopIteration:
                self._items = iter(())
                return None
            number, self._drawn = self._drawn, self._drawn + 1
            self._digest = replay.digest([indices], self._digest)
            self._record_sampler()
            if number not in self._beyond:
                # A sampler may fill the same list again.
                self._waiting[number] = copy.copy(indices) if type(indices) is list else indices
                if number >= self._skipped:
                    return number
                self.deliver(BatchResult(number))

    def peek(self) -> tuple[int, Any]:
        """For reading in this process: the first batch that is not delivered."""
        number = next(iter(self._waiting)) if self._waiting else self.draw()
        if number is None:
            raise StopIteration
        return number, self._waiting[number]

    def items(self) -> Iterator[tuple[int, Any]]:
        """For the pipeline: all that is not yet delivered, as values that the supervisor can read."""
        for number in list(self._waiting):
            yield self._plain(number)
        while (drawn := self.draw()) is not None:
            yield self._plain(drawn)

    def _plain(self, number: int) -> tuple[int, Any]:
        indices = self._waiting[number]
        if self._batched and not hasattr(indices, "__len__"):
            indices = self._waiting[number] = list(indices)
        plain = type(indices) is int or (type(indices) is list and set(map(type, indices)) <= {int})
        return number, indices if plain else objects.dump(indices)

    def deliver(self, result: BatchResult) -> None:
        self._beyond.add(result.number)
        del self._waiting[result.number]
        while self._done in self._beyond and self._done < self._drawn:
            self._beyond.remove(self._done)
            del self._after[self._done]
            self._done += 1

    def save(self) -> dict[str, Any]:
        after = self._after[self._done]
        return {
            "batches": self._done,
            "beyond": sorted(self._beyond),
            "generators": list(self.openings),
            "unread": self._generators.own_states() if len(self.openings) == 1 else None,
            "sampler": after.states,
            "digest": None if after.states else after.digest,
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
                # At its end, a sampler that gives another batch had already reset itself for the next epoch.
                if next(items, _END) is not _END:
                    self._load_sampler(own)
                items = iter(())
            elif not own:
                self._replay(items, saved["digest"])
            self._drawn = self._done
            self.attach(items)
            if len(self.openings) > 1:
                self.draw()

    def _replay(self, items: Iterator[Any], digest: int | None) -> None:
        for _ in range(self._done):
            if (indices := next(items, _END)) is _END:
                raise ValueError(f"the state is after {self._done} batches, and the sampler gives fewer")
            self._digest = replay.digest([indices], self._digest)
        if digest not in (None, self._digest):
            sampler = self._sampler.sampler if type(self._sampler) is BatchSampler else self._sampler
            log(
                WARNING,
                f"{type(sampler).__name__} gives another order than before the state was saved, so this "
                "epoch may repeat rows and miss others; set its epoch before iterating, or give it "
                "state_dict and load_state_dict",
            )

    def _load_sampler(self, own: dict[str, Any] | None) -> None:
        if own and "sampler" in own:
            stateful_sampler(self._sampler).load_state_dict(copy.deepcopy(own["sampler"]))


def unpickled(bookmark: Bookmark) -> Bookmark:
    state, earlier = (
        objects.load(each) if type(each) is bytes else each for each in (bookmark.state, bookmark.earlier)
    )
    return bookmark._replace(state=state, earlier=earlier)


class StreamPositions:
    """The copies of an iterable dataset, which give a batch each in turn."""

    def __init__(self, earlier: list[Any]) -> None:
        """`earlier` has each copy's own state from before this epoch, or None."""
        self.finished = False
        self.turn = 0
        self.bookmarks = [Bookmark(earlier=state) for state in earlier]

    @property
    def steps(self) -> int:
        return sum(bookmark.batches for bookmark in self.bookmarks)

    def items(self) -> Iterator[Any]:
        return iter(())

    def deliver(self, result: BatchResult) -> None:
        bookmark = self.bookmarks[result.number]
        self.bookmarks[result.number] = bookmark._replace(
            batches=bookmark.batches + (not result.empty),
            state=result.state,
            ended=result.last,
            digest=result.digest,
        )
        self.turn = (result.number + 1) % len(self.bookmarks)

    def save(self) -> dict[str, Any]:
        return {"turn": self.turn, "workers": tuple(self.bookmarks)}

    def load(self, saved: dict[str, Any]) -> None:
        self.turn, self.bookmarks = saved["turn"], [Bookmark(**each) for each in saved["workers"]]


EpochPosition = SamplerPosition | StreamPositions
