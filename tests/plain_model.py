"""What a pipeline must give, in plain Python. It imports neither mdpipe nor NumPy.

Debug mode shares the scheduler and the ops with the pools, so a mistake in either shows in both. This model
shares no code: each op is a generator. A row is a dict of nested lists of whole numbers.

The docs do not say which order a seed gives, but saved states depend on it. So the model spells out the rule
for random orders too, and a change to that rule fails the comparison.
"""

from bisect import bisect_right
from itertools import accumulate, count, islice
from typing import NamedTuple

BAD = "a bad row that waits to be replaced"


class AllRowsBad(Exception):
    """mdpipe raises an error here, in any mode."""


class Pass(NamedTuple):
    """One reading of a stream, from its start to its end."""

    seed: int
    epoch: int
    replaces: bool  # bad rows are replaced; otherwise they are skipped
    repeats: tuple = ()  # which turn each later `repeat` is on, the nearest first

    def key(self):
        turns = [number for level, turn in enumerate(self.repeats) if turn for number in (level, turn)]
        return _key_of(self.seed, self.epoch, *turns)


def _splitmix64(state, steps):
    x = (state + steps * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ x >> shift) * factor % 2**64
    return x


def _key_of(*numbers):
    key = 0
    for number in numbers:
        key = _splitmix64(key + number, 1)
    return key


def _permuted(items, key):
    return [items[place] for place in sorted(range(len(items)), key=lambda place: _splitmix64(key, place))]


def _groups(rows, size):
    rows = iter(rows)
    while group := list(islice(rows, size)):
        yield group


def _stacked(rows):
    """A batch, padded with zeros to its longest row."""
    longest = {name: max(len(row[name]) for row in rows) for name in rows[0]}
    return {
        name: [row[name] + [0] * (size - len(row[name])) for row in rows] for name, size in longest.items()
    }


def _replaced(rows):
    """Each bad row gives way to the next good one, going round at the end."""
    good = [place for place, row in enumerate(rows) if row is not BAD]
    if rows and not good:
        raise AllRowsBad
    return [rows[next((later for later in good if later >= place), good[0])] for place in range(len(rows))]


def _attempts(function, rows, this):
    """What `function` makes of each row, as a list of rows. It raises ValueError at a bad one."""
    failed = succeeded = False
    for row in rows:
        try:
            made = [BAD] if row is BAD else function(row)
            succeeded |= row is not BAD
        except ValueError:
            made, failed = [BAD] * this.replaces, True
        yield from made
    if failed and not succeeded:
        raise AllRowsBad


class Stream:
    def __init__(self, rows, pools=0):
        self.rows = rows  # a function from a Pass to an iterable of rows
        self.pools = pools  # how many ops with a pool lie between it and its first source

    def epochs(self, number, seed, replaces):
        return [_replaced(list(self.rows(Pass(seed, epoch, replaces)))) for epoch in range(number)]

    def _pooled(self, rows):
        return Stream(rows, self.pools + 1)

    def _each(self, function):
        return self._pooled(lambda this: _attempts(function, self.rows(this), this))

    def _edited(self, edit):
        return Stream(lambda this: (row if row is BAD else edit(row) for row in self.rows(this)), self.pools)

    def map(self, function, inputs, output):
        def mapped(row):
            value = function(*[row[name] for name in inputs])
            if len(inputs) == 1:
                return [dict((output, value) if name in inputs else (name, row[name]) for name in row)]
            return [{output: value} | {name: row[name] for name in row if name not in inputs}]

        return self._each(mapped)

    def filter(self, predicate):
        return self._each(lambda row: [row] if predicate(*row.values()) else [])

    def flat_map(self, function):
        return self._each(lambda row: [dict.fromkeys(row, value) for value in function(*row.values())])

    def rename(self, old, new):
        return self._edited(lambda row: {new if name == old else name: row[name] for name in row})

    def project(self, names):
        return self._edited(lambda row: {name: row[name] for name in names})

    def take(self, number):
        return Stream(lambda this: islice(self.rows(this), number), self.pools)

    def skip(self, number):
        return Stream(lambda this: islice(self.rows(this), number, None), self.pools)

    def repeat(self, times=None):
        def rows(this):
            for turn in count() if times is None else range(times):
                empty = True
                for row in self.rows(this._replace(repeats=(turn, *this.repeats))):
                    empty = False
                    yield row
                if empty and times is None:
                    return

        return Stream(rows, self.pools)

    def concat(self, other):
        return Stream(lambda this: (row for part in (self, other) for row in part.rows(this)), self.pools)

    def zip(self, other):
        return self._pooled(
            lambda this: (BAD if BAD in (a, b) else a | b for a, b in zip(self.rows(this), other.rows(this)))
        )

    def batch(self, size, drop_remainder):
        def rows(this):
            for group in _groups(self.rows(this), size):
                if len(group) == size or not drop_remainder:
                    yield BAD if all(row is BAD for row in group) else _stacked(_replaced(group))

        return self._pooled(rows)

    def bucket(self, name, boundaries, sizes, drop_remainder):
        def rows(this):
            buckets = [[] for _ in sizes]
            for row in self.rows(this):
                if row is not BAD:
                    number = sum(len(row[name]) >= boundary for boundary in boundaries)
                    buckets[number].append(row)
                    if len(buckets[number]) == sizes[number]:
                        yield _stacked(buckets[number])
                        buckets[number] = []
            yield from (_stacked(left) for left in buckets if left and not drop_remainder)

        return self._pooled(rows)

    def pack(self, name, length, drop_remainder):
        def rows(this):
            numbers = (number for row in self.rows(this) if row is not BAD for number in row[name])
            return (
                {name: run} for run in _groups(numbers, length) if len(run) == length or not drop_remainder
            )

        return self._pooled(rows)

    def shuffle(self, size):
        """The next input takes the place of a random row. The last rows leave in random order."""

        def rows(this):
            key, numbered = _key_of(this.key(), self.pools + 1), enumerate(self.rows(this))
            buffer = list(islice(numbered, size))
            for step in count() if len(buffer) == size else ():
                place = _splitmix64(key, step) % size
                yield buffer[place][1]
                buffer[place : place + 1] = islice(numbered, 1)
                if len(buffer) < size:
                    break
            yield from (row for _, row in sorted(buffer, key=lambda pair: _splitmix64(_key_of(key), pair[0])))

        return self._pooled(rows)

    def mix(self, other, weights):
        def rows(this):
            key, inputs = _key_of(this.key(), self.pools + 1), [iter(self.rows(this)), iter(other.rows(this))]
            bounds = [total / sum(weights) for total in accumulate(weights[:-1])]
            for step in count():
                row = next(inputs[bisect_right(bounds, _splitmix64(key, step) / 2**64)], None)
                if row is None:
                    return
                yield row

        return self._pooled(rows)


def strided(rows, shuffle=False, shards=1, shard=0, exact=False):
    """A random-access source or a generator: a shard is every Nth row of one order."""

    def share(this):
        order = _permuted(rows, this.key()) if shuffle else rows
        return (order if exact else (order * shards)[: -(-len(rows) // shards) * shards])[shard::shards]

    return Stream(share)


def in_blocks(blocks, shuffle=False, shards=1, shard=0, exact=False):
    """Streamed files: a shard is a run of rows through the blocks."""

    def share(this):
        order = [row for block in (_permuted(blocks, this.key()) if shuffle else blocks) for row in block]
        if exact:
            return order[len(order) * shard // shards : len(order) * (shard + 1) // shards]
        length = -(-len(order) // shards)
        return (order * shards)[length * shard : length * (shard + 1)]

    return Stream(share)
