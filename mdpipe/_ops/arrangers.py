"""Shuffle, mix, pack, and the batches whose size varies."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from mdpipe._ops.batching import BatchInfo, Collator, PadInfo
from mdpipe._ops.draws import combine, keyed
from mdpipe._ops.job import Fatal, Sink
from mdpipe._ops.mapping import describe_function
from mdpipe._ops.op import ENDLESS, Length
from mdpipe._ops.seeding import Seeder
from mdpipe._ops.sequencing import Arrangement, Pass, Row, SequenceOp
from mdpipe._plan.checks import check_int


def _key(state: Pass) -> int:
    """Leaves out the source, so that zipped branches which shuffle alike stay paired."""
    return combine(state.job.pass_key(), state.job.node.salt[1])


def _draws(key: int, start: int) -> Iterator[int]:
    for first in count(start, 1024):
        yield from keyed(key, np.arange(first, first + 1024)).tolist()


def _unknown(inputs: Sequence[Length]) -> Length:
    return ENDLESS if all(length == ENDLESS for length in inputs) else None


@dataclass(eq=False)
class ShuffleOp(SequenceOp):
    """Output t leaves place draw(t) of the buffer, and input t + size takes it."""

    size: int

    def fingerprint(self) -> Any:
        return self.size

    def arrange(self, state: Pass) -> Arrangement:
        (port,), key, size = state.ports, _key(state), self.size
        draws, buffer = _draws(key, state.number), dict[int, int]()
        while len(buffer) < size and (port.ids or (yield from port.wait())):
            names = np.array([port.ids.popleft() for _ in range(min(len(port.ids), size - len(buffer)))])
            places = (keyed(key, np.maximum(names - size, 0)) % np.uint64(size)).astype(np.int64)
            buffer.update(zip(np.where(names < size, names, places).tolist(), names.tolist()))
        while len(buffer) == size:
            place = next(draws) % size
            yield (buffer.pop(place),), 0
            if port.ids or (yield from port.wait()):
                buffer[place] = port.ids.popleft()
        left = np.array(list(buffer.values()), np.int64)
        for name in left[np.argsort(keyed(combine(key), left))].tolist():
            yield (name,), 0


@dataclass(eq=False)
class MixOp(SequenceOp):
    """Ends when the input that is drawn has run out, so the weights hold to the end."""

    weights: Sequence[float]
    shard_id: int = 0

    def length(self, inputs: Sequence[Length]) -> Length:
        return _unknown(inputs)

    def fingerprint(self) -> Any:
        return self.weights

    def arrange(self, state: Pass) -> Arrangement:
        bounds = (np.cumsum(self.weights) / sum(self.weights) * 2.0**64).tolist()[:-1]
        key = combine(_key(state), self.shard_id) if self.shard_id else _key(state)
        for draw in _draws(key, state.number):
            port = state.ports[bisect_right(bounds, draw)]
            if not (port.ids or (yield from port.wait())):
                return
            yield (port.ids.popleft(),), 0


@dataclass(eq=False)
class PackOp(SequenceOp):
    """The mark is how much of the last input has been used."""

    column: str
    size: int
    drop_remainder: bool

    def length(self, inputs: Sequence[Length]) -> Length:
        return _unknown(inputs)

    def fingerprint(self) -> Any:
        return [self.column, self.size, self.drop_remainder]

    def arrange(self, state: Pass) -> Arrangement:
        (port,), used = state.ports, state.mark
        ids: list[int] = []
        room = self.size
        while port.ids or (yield from port.wait()):
            ids.append(port.ids.popleft())
            row = state.rows[ids[-1]]
            state.job.at = row.key
            value = row.value(self.column) if row.names else np.empty(0)
            if not isinstance(value, np.ndarray) or not value.ndim:
                raise Fatal(f"column {self.column!r} must hold sequences of numbers, not {value!r:.80}")
            while len(value) - used >= room:
                used += room
                carried = used < len(value)
                yield ids, used * carried
                ids, room = ids[-1:] if carried else [], self.size
            room, used = room - (len(value) - used), 0
        if room < self.size and not self.drop_remainder:
            yield ids, 0

    def assemble(self, state: Pass, sink: Sink, rows: list[Row], number: int, mark: int) -> None:
        pieces, room, start = [], self.size, mark
        for row in rows:
            if row.names and len(piece := row.value(self.column)[start : start + room]):
                pieces.append(piece)
                room -= len(piece)
            start = 0
        key = rows[0].key
        sink.add((key[0] ^ combine(mark), *key[1:]), (self.column,), (np.concatenate(pieces),))


class _Batching(SequenceOp):
    """Bad rows that wait for a replacement are dropped here: these batches fill up without them."""

    collator: Collator

    def length(self, inputs: Sequence[Length]) -> Length:
        return _unknown(inputs)

    def pad_info(self, state: Pass, rows: list[Row]) -> PadInfo | None:
        return None

    def assemble(self, state: Pass, sink: Sink, rows: list[Row], number: int, mark: int) -> None:
        rows = [row for row in rows if row.names]
        columns = {name: [row.value(name) for row in rows] for name in rows[0].names}
        sink.add_block(
            self.collator.collate(state.job, rows[0].key, number, columns, self.pad_info(state, rows))
        )


@dataclass(eq=False)
class VariableBatchOp(_Batching):
    size: Callable[[BatchInfo], int]
    drop_remainder: bool
    collator: Collator

    def fingerprint(self) -> Any:
        return [describe_function(self.size), self.drop_remainder, self.collator.fingerprint()]

    def user_code(self) -> list[Any]:
        return [self.size, self.collator.function]

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder([self.size])

    def arrange(self, state: Pass) -> Arrangement:
        (port,) = state.ports
        while port.ids or (yield from port.wait()):
            state.job.at = state.rows[port.ids[0]].key
            state.job.enter(combine(_key(state), state.number), state.job.at[3], self._seeder)
            size = self.size(BatchInfo(state.job.work.pass_id[0], state.number))
            size = check_int("the result of batch_size", size, 1)
            ids, good = [], 0
            while good < size and (port.ids or (yield from port.wait())):
                ids.append(port.ids.popleft())
                good += bool(state.rows[ids[-1]].names)
            if good == size or (good and not self.drop_remainder):
                yield ids, 0


@dataclass(eq=False)
class BucketOp(_Batching):
    columns: tuple[str, ...]
    boundaries: Sequence[int]
    sizes: Sequence[int]
    measure: Callable[..., Any] | None
    pad_to_boundary: bool
    drop_remainder: bool
    collator: Collator
    _giving: int = field(default=0, init=False)  # the bucket of the batch being assembled

    def fingerprint(self) -> Any:
        settings = [self.columns, self.boundaries, self.sizes, self.pad_to_boundary, self.drop_remainder]
        return [*settings, self.measure and describe_function(self.measure), self.collator.fingerprint()]

    def user_code(self) -> list[Any]:
        return [self.measure]

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder([self.measure])

    def _bucket(self, state: Pass, row: Row) -> int:
        state.job.at = row.key
        values = [row.value(name) for name in self.columns]
        if self.measure is None:
            return bisect_right(self.boundaries, len(values[0]))
        state.job.enter(combine(row.key[0], *state.job.node.salt), row.key[3], self._seeder)
        views = [value.view() if isinstance(value, np.ndarray) else value for value in values]
        for view in views:
            if isinstance(view, np.ndarray):
                view.flags.writeable = False
        return bisect_right(self.boundaries, int(self.measure(*views)))

    def arrange(self, state: Pass) -> Arrangement:
        (port,) = state.ports
        buckets: list[list[int]] = [[] for _ in self.sizes]
        holes: list[int] = []
        while port.ids or (yield from port.wait()):
            name = port.ids.popleft()
            if not state.rows[name].names:
                holes.append(name)
                continue
            bucket = self._bucket(state, state.rows[name])
            buckets[bucket].append(name)
            if len(buckets[bucket]) == self.sizes[bucket]:
                self._giving = bucket
                yield buckets[bucket] + holes, 0
                buckets[bucket], holes = [], []
        for bucket, ids in enumerate(() if self.drop_remainder else buckets):
            if ids:
                self._giving = bucket
                yield ids, 0

    def pad_info(self, state: Pass, rows: list[Row]) -> PadInfo | None:
        given = self.collator.pad_info
        if not self.pad_to_boundary or not given:
            return None
        bucket = self._bucket(state, rows[0]) if state.replaying else self._giving
        if bucket == len(self.boundaries):
            raise Fatal("with pad_to_bucket_boundary, every row must be shorter than the last boundary")
        size = self.boundaries[bucket] - 1
        return {
            name: (shape and [size if each is None else each for each in shape], fill)
            for name, (shape, fill) in given.items()
        }
