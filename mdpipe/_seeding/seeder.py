"""Seeding the generators that a user's function may draw from, so that its draws depend on the row alone."""

from __future__ import annotations

import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mdpipe._seeding import generators
from mdpipe._seeding.draws import combine
from mdpipe._seeding.generators import engine, seed_on_import, seed_opencv, seed_torch
from mdpipe._seeding.reach import instances_within, reachable
from mdpipe._seeding.unseeded import unseeded
from mdpipe._seeding.watching import Watch, can_watch, next_draws

_MAX_DISTANT = 64  # generators beyond those that `reachable` finds; seeding each costs about 10 µs a row
_MIN_WATCHED_ROWS = 32  # a watch costs as much as seeding about ten rows
_TRIAL_ROWS = 8  # watched one at a time, so that a function that draws on most rows has no chunk redone


class FoundGenerators:
    """The generators within one function or dataset."""

    def __init__(self, root: Any) -> None:
        self.root = root  # `_found` goes by its id, which must not be reused
        self.generators = instances_within(root, generators.generator_types())

    def __reduce__(self) -> Any:
        return tuple, ()  # it means nothing in another process


_found: weakref.WeakValueDictionary[int, FoundGenerators] = weakref.WeakValueDictionary()


def prepare_seeding(code: Iterable[Any]) -> list[FoundGenerators]:
    """Search once, in the template: in a worker it would copy every page of a large dataset.

    The results serve each `Seeder` for as long as the caller keeps them.
    """
    results = [FoundGenerators(root) for root in code if root is not None]
    _found.update({id(each.root): each for each in results})
    if results:
        unseeded.prepare()
        if seed_on_import not in sys.meta_path:
            sys.meta_path.insert(0, seed_on_import)
    return results


def _near_generators(functions: list[Any]) -> list[Any]:
    kinds, shared = generators.generator_types(), (random._inst, np.random.mtrand._rand)
    return [
        value
        for value in reachable(functions)
        if issubclass(type(value), kinds)
        and not issubclass(type(value), np.random.BitGenerator)
        and not any(value is each for each in shared)
    ]


def held_generators(functions: list[Any]) -> list[Any]:
    """A generator's place in this list is part of its seed.

    Those that `reachable` finds come first, so that the unlimited search changes no draw of theirs.
    """
    near = _near_generators(functions)
    known = {id(engine(each)) for each in (*near, *generators.global_engines())}
    distant = []
    for function in functions:
        for generator in (_found.get(id(function)) or FoundGenerators(function)).generators:
            if id(engine(generator)) not in known and not isinstance(generator, random.SystemRandom):
                known.add(id(engine(generator)))
                distant.append(generator)
    if len(distant) > _MAX_DISTANT:
        names = ", ".join(getattr(each, "__name__", type(each).__name__) for each in functions)
        unseeded.warn_once(
            f"{names} holds {len(near) + len(distant):,} random generators, and only the first "
            f"{len(near) + _MAX_DISTANT:,} are seeded for each row. Use mdpipe.rng() in their place"
        )
    return near + distant[:_MAX_DISTANT]


class _Overwritten:
    """What seeding has overwritten in the trainer's process."""

    def __init__(self) -> None:
        self.held: dict[int, tuple[Any, Any]] = {}
        self.opencv: int | None = None


class _Borrowing(threading.local):
    saved: _Overwritten | None = None


_borrowing = _Borrowing()


class _Latest(threading.local):
    row: tuple[Seeder, int] | None = None  # that was seeded, and its key


_latest = _Latest()


def last_row_drew() -> bool:
    """Whether a generator has moved since this thread last seeded them for a row."""
    if _latest.row is None:
        return False
    seeder, key = _latest.row
    found = next_draws(), seeder.held_states()
    seeder.seed(key)
    _latest.row = None
    return found != (next_draws(), seeder.held_states())


class Seeder:
    """Seeds the global generators, and those that some functions hold."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self.held = held_generators(list(functions))
        self._draws = bool(self.held)  # also set once a watch has seen a global generator used
        self._quiet_watches = 0
        self.spoilt_flights = 0  # overlapped runs in a row that drew from a shared generator
        if unseeded.active:
            unseeded.seeded.update({id(engine(each)): each for each in self.held})

    def seed(self, key: int) -> None:
        _latest.row = self, key
        self.seed_globals(key)
        self.seed_opencv(key)
        if self.held:
            self.seed_held(key)

    def seed_globals(self, key: int) -> None:
        seed_on_import.key = key
        random.seed(key)
        np.random.seed(key >> 32)
        seed_torch(key)

    def seed_opencv(self, key: int) -> None:
        if (saved := _borrowing.saved) is not None and saved.opencv is None:
            saved.opencv = generators.draw_from_opencv()
        seed_opencv(key)

    def seed_held(self, key: int) -> None:
        saved = _borrowing.saved
        for number, held in enumerate(self.held):
            if saved is not None and id(engine(held)) not in saved.held:
                saved.held[id(engine(held))] = held, generators.get_state(held)
            generators.seed_generator(held, combine(key, number))

    def held_states(self) -> list[int]:
        return [generators.state_hash(generators.get_state(each)) for each in self.held]

    def checkpoint(self, key: int) -> Callable[[], None]:
        """A function that puts every generator back as it is now, for a retry of the row with this key."""
        saved = [(each, generators.get_state(each)) for each in self.held]
        shared = generators.global_states()

        def rewind() -> None:
            generators.set_global_states(shared)
            self.seed_opencv(key)  # its state cannot be read
            for generator, state in saved:
                generators.set_state(generator, state)

        return rewind

    def rows_to_watch(self, rows: int) -> int:
        """How many of these rows to run under a watch instead of seeding each, which costs about 8 µs."""
        if self._draws or rows < _MIN_WATCHED_ROWS or not can_watch():
            return 0
        return 1 if self._quiet_watches < _TRIAL_ROWS else rows

    def watch(self, key: int) -> Watch:
        """The first row, whose key this is, is seeded as usual."""
        return Watch(lambda: self.seed(key))

    def drew(self, watch: Watch) -> bool:
        """End a watch. After a draw, every row is seeded."""
        self._draws = watch.end()
        self._quiet_watches += not self._draws
        _latest.row = None
        return self._draws


class StreamSeeder(Seeder):
    """For a source that is read in order. The generators that it holds are its state, and are left alone."""

    def __init__(self, source: Any) -> None:
        super().__init__(())
        self.held = _near_generators([source])
        self.seeds_held = False  # set only to finish a pass from a version 1 state, which did seed them

    def seed(self, key: int) -> None:
        """It leaves OpenCV's generator alone too: the source may have seeded that for the whole pass."""
        self.seed_globals(key)
        if self.seeds_held:
            self.seed_held(key)


def restore_held() -> None:
    """In the trainer's process, give the generators that functions hold their own states back."""
    if (saved := _borrowing.saved) is not None:
        while saved.held:
            generators.set_state(*saved.held.popitem()[1])


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Run ops in the trainer's own process, and afterwards put back every generator that they seeded."""
    states = generators.global_states()
    outer, saved = _borrowing.saved, _Overwritten()
    _borrowing.saved = saved
    hooks = sys.meta_path
    if hooked := seed_on_import not in hooks:
        sys.meta_path = [seed_on_import, *hooks]  # a new list, since another thread may be going through it
    try:
        yield
    finally:
        if hooked:
            hooks[:] = [each for each in sys.meta_path if each is not seed_on_import]
            sys.meta_path = hooks
        restore_held()
        _borrowing.saved = outer
        generators.set_global_states(states)
        if saved.opencv is not None:  # its state cannot be set, so it goes on from a draw of its own
            seed_opencv(saved.opencv)
