"""The source that reads a user's generator function or iterable, in order, in one worker."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mdpipe._ops.context import Sink, TaskContext, as_row
from mdpipe._ops.indexed_source import cast_row
from mdpipe._ops.one_shot import KeptRows, is_one_shot
from mdpipe._ops.op import Length, Op, Shard
from mdpipe._ops.replay import OTHER_ROWS, digest, has_state
from mdpipe._ops.source_generators import SourceGenerators
from mdpipe._plan.errors import Fatal
from mdpipe._plan.traits import Traits
from mdpipe._schedule.splits import ReaderState, SplitRange, Splits
from mdpipe._schedule.task import MORE
from mdpipe._seeding.draws import combine, nth_key
from mdpipe._seeding.seeder import StreamSeeder, held_generators
from mdpipe._seeding.unseeded import unseeded


@dataclass
class _OpenPass:
    """An iterator that the worker keeps open between tasks."""

    items: Iterator[Any]
    made: int = 0  # rows taken from it, those of other shards included
    unreset: int | None = None  # see `_first_row_without_reset`
    place: tuple[int, int] | None = None  # the key of the pass, and the rows given


@dataclass(eq=False)
class GeneratorOp(Op):
    source: Any
    columns: tuple[str, ...]
    types: Sequence[np.dtype[Any]] | None = None
    worker_init: Callable[[int], None] | None = None
    num_shards: int = 1
    shard_id: int = 0
    exact: bool = False
    kept: KeptRows = field(default_factory=KeptRows)
    _open: _OpenPass | None = field(default=None, init=False)
    _first_state: str | None = field(default=None, init=False)
    _used: bool = field(default=False, init=False)
    _passes_ended: int = field(default=0, init=False)

    def traits(self) -> Traits:
        return Splits(1, sequential=True)

    def shard(self) -> Shard:
        return Shard(self.num_shards, self.shard_id, self.exact)

    def length(self, inputs: Sequence[Length]) -> Length:
        try:
            size = len(self.source)
        except TypeError:
            return None
        return len(range(self.shard_id, size, self.num_shards)) if self.exact else -(-size // self.num_shards)

    def fingerprint(self) -> Any:
        return self.columns

    def user_code(self) -> list[Any]:
        return [self.source]

    def keeps_state(self) -> bool:
        return has_state(self.source) or bool(held_generators([self.source]))

    @cached_property
    def _seeder(self) -> StreamSeeder:
        return StreamSeeder(self.source)

    @cached_property
    def _own(self) -> SourceGenerators:
        """Empty for a source that has a `state_dict`, which saves its generators itself."""
        return SourceGenerators([] if has_state(self.source) else held_generators([self.source]))

    def start(self, worker: int, pool_size: int) -> None:
        vars(self).pop("_own", None)
        super().start(worker, pool_size)

    def _draws_key(self, task: TaskContext, base: int) -> int:
        """A one-shot iterator gives the first pass's rows, also in a worker that began at a later one."""
        if self._one_shot:
            return combine(combine(task.spec.seed, 0), task.node.rng_id.source)
        return base

    @cached_property
    def _one_shot(self) -> bool:
        return is_one_shot(self.source)

    def _iterate(self) -> Iterator[Any]:
        source = self.source
        if self._one_shot:
            return self.kept.read(source)
        items: Iterator[Any] = iter(source if hasattr(type(source), "__iter__") else source())
        return items

    def _begin(self, state: str | None) -> Iterator[Any]:
        source = self.source
        if has_state(source):  # each pass starts from the same state, however far the last one got
            # One that is its own iterator may have no state until `__iter__` has opened its cursor.
            with contextlib.suppress(*[Exception] if isinstance(source, Iterator) else []):
                if not self._used:
                    self._first_state = self._state(source)
                if (wanted := state or self._first_state) is not None:
                    source.load_state_dict(json.loads(wanted))
        items = self._iterate()
        self._used = True
        # Load it now if it belongs to the iterator, or if `__iter__` has undone the load above.
        if state is not None and (not has_state(source) or (items is source and self._state(items) != state)):
            items.load_state_dict(json.loads(state))  # type: ignore[attr-defined]
        return items

    @staticmethod
    def _state(holder: Any) -> str:
        state = holder.state_dict()
        try:
            return json.dumps(state)
        except TypeError as error:
            raise Fatal(f"its state_dict() must give what JSON can hold: {error}") from None

    def _open_pass(self, task: TaskContext, base: int, saved: ReaderState | None) -> _OpenPass:
        task.at, base = (0, task.node.stage, 0, 0), self._draws_key(task, base)
        seeder, state = self._seeder, saved.own if saved else None
        seeder.seeds_held = saved is not None and saved.generators is None
        self._own.begin_pass(base, any(task.spec.pass_id), (saved.generators or "[]") if saved else None)
        unreset = self._first_row_without_reset(task, base) if state is None else None
        task.enter(base, 0, seeder)
        seeder.seed_opencv(base)
        return _OpenPass(self._begin(state), saved.made if saved and state else 0, unreset)

    def _first_row_without_reset(self, task: TaskContext, base: int) -> int | None:
        """Before the second pass: the digest of its first row if the source's state were not reset.

        If the real first row differs, the source carries state between epochs, which earns a warning.
        """
        if self._passes_ended != 1 or self._first_state is None:
            return None
        self._passes_ended += 1
        if self._state(self.source) == self._first_state:
            return None
        with contextlib.suppress(Exception):  # StopIteration, if its state is just its place
            task.enter(base, 0, self._seeder)
            self._seeder.seed_opencv(base)
            items = self._iterate()
            task.enter(combine(base), 0, self._seeder)
            return digest(as_row(next(items), self.columns))
        return None

    def _compare_first_rows(self, task: TaskContext, unreset: int, row: Any) -> None:
        if digest(as_row(row, self.columns)) != unreset:
            unseeded.warn_once(
                f"The source of {task.node.name} carries state from one epoch to the next, such as a count "
                "of epochs, but every epoch starts from its first state_dict(). To vary the epochs, draw "
                "from mdpipe.rng()"
            )

    def run(self, task: TaskContext) -> None:
        skip, stop, saved = task.detail(SplitRange)
        base = combine(task.pass_key(), task.node.rng_id.source)
        reading, self._open = self._open, None
        at = skip
        if reading is None or reading.place != (base, skip):
            at = saved.rows if saved and saved.own is not None else 0
            reading = self._open_pass(task, base, saved)
        sink, values = Sink(task, task.spec.max_rows), None
        holder = next((each for each in (self.source, reading.items) if has_state(each)), None)
        try:
            while stop is None or at < stop:
                # A source that resumes by running again needs a ReaderState from its first row on.
                if sink.rows and (sink.is_full() or (at == 1 and holder is None)):
                    state = None if holder is None else self._state(holder)
                    reached = ReaderState(at, digest(values or ()), state, reading.made, self._own.save())
                    holds = self._own.generators or self._seeder.held
                    task.needs = MORE
                    task.progress = (
                        reached
                        if holds and not self._seeder.seeds_held
                        else reached._replace(generators=None)
                    )
                    self._open, reading.place = reading, (base, at)
                    break
                found = self._next_row(task, reading, base, at)
                if found is None:
                    self._passes_ended += 1
                    break
                key, values = found
                at += 1
                if at > skip:
                    sink.add(key, self.columns, values)
                elif saved and at == saved.rows and digest(values) != saved.digest:
                    raise Fatal(OTHER_ROWS)
        finally:
            sink.flush()
            task.units = sink.rows
        if self._own.behind and self._own.used():
            self._own.behind = False
            unseeded.warn_once(
                f"{task.node.name} starts at a later epoch, but the random generator that its source holds "
                "is as it was before the first, so the rows may differ from an unbroken run's. Draw from "
                "mdpipe.rng(), which follows the epoch"
            )

    def _next_row(
        self, task: TaskContext, reading: _OpenPass, base: int, at: int
    ) -> tuple[Any, Sequence[Any]] | None:
        """This shard's row number `at`, with its key."""
        position, draws = at * self.num_shards + self.shard_id, self._draws_key(task, base)
        while (made := reading.made) <= position:
            key = nth_key(base, made)
            task.at = (key, task.node.stage, made, made)
            task.enter(combine(nth_key(draws, made)), made, self._seeder)
            try:
                row = next(reading.items)
            except StopIteration:
                if self.exact or made <= at * self.num_shards:
                    return None
                # The last round is short: wrap, so that every shard has as many rows.
                reading.items = iter(())
                return self._wrap(task, base, position % made)
            if not made and reading.unreset is not None:
                self._compare_first_rows(task, reading.unreset, row)
            reading.made = made + 1
        if self.types is not None:
            return task.at, cast_row(row, self.columns, self.types)
        return task.at, as_row(row, self.columns)

    def _wrap(self, task: TaskContext, base: int, at: int) -> tuple[Any, Sequence[Any]] | None:
        """Row `at` of the pass again. Only some shards need one, so it must not move the held generators."""
        whole = GeneratorOp(self.source, self.columns, self.types)
        whole._seeder = self._seeder
        with self._own.rewound():
            return whole._next_row(task, _OpenPass(self._begin(None)), base, at)
