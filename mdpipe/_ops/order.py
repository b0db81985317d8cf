"""The order in which an indexed source is read, as a pure function of a key and a place."""

from __future__ import annotations

import functools
import hashlib
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._seeding.draws import combine, keyed

Indices = NDArray[np.int64]

# Up to this many rows a permutation is a table of at most 1 MiB; beyond, places are computed singly.
_TABLE_ROWS = 2**17
_FEISTEL_ROUNDS = 6


def _uniform(key: int, positions: NDArray[Any]) -> NDArray[np.float64]:
    return (keyed(key, positions) >> np.uint64(11)) * 2.0**-53


def _digest(values: NDArray[Any]) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()[:16]


@functools.lru_cache(maxsize=8)
def _table(rows: int, key: int) -> Indices:
    # Sorting distinct keys gives one answer under every NumPy; Generator.permutation promises none.
    return np.argsort(keyed(key, np.arange(rows))).astype(np.int64, copy=False)


def _feistel(rows: int, key: int, positions: Indices) -> Indices:
    """A keyed bijection of a square just above `rows`, applied again to values that fall outside."""
    side = np.uint64(math.isqrt(rows - 1) + 1)
    high, low = np.divmod(positions.astype(np.uint64), side)
    for turn in range(_FEISTEL_ROUNDS):
        high, low = low, (high + (keyed(combine(key, turn), low) >> np.uint64(1))) % side
    result: Indices = (high * side + low).astype(np.int64)
    outside = result >= rows
    if outside.any():
        result[outside] = _feistel(rows, key, result[outside])
    return result


def permute(rows: int, key: int, positions: Indices) -> Indices:
    """The values at `positions` of the permutation of range(rows) that `key` names."""
    return _table(rows, key)[positions] if rows <= _TABLE_ROWS else _feistel(rows, key, positions)


class Order(ABC):
    """One pass over a dataset, the same on every rank that holds the same key."""

    length: int

    def is_fixed(self) -> bool:
        """Whether it is known to be the same in every pass."""
        return False

    @abstractmethod
    def indices(self, key: int, positions: Indices) -> Indices:
        """Dataset indices at the given places, each below `length`, of the pass named by `key`."""

    @abstractmethod
    def describe(self) -> str:
        """Differs when the order does, for fingerprints."""


@dataclass
class Sequential(Order):
    length: int
    start: int = 0

    def is_fixed(self) -> bool:
        return True

    def indices(self, key: int, positions: Indices) -> Indices:
        return positions + self.start

    def describe(self) -> str:
        return f"sequential({self.length}, {self.start})"


@dataclass
class Shuffled(Order):
    length: int

    def indices(self, key: int, positions: Indices) -> Indices:
        return permute(self.length, key, positions)

    def describe(self) -> str:
        return f"shuffled({self.length})"


@dataclass
class WithReplacement(Order):
    length: int

    def indices(self, key: int, positions: Indices) -> Indices:
        return (keyed(key, positions) % np.uint64(self.length)).astype(np.int64)

    def describe(self) -> str:
        return f"with_replacement({self.length})"


@dataclass
class Subrange(Order):
    """Consecutive places of another order."""

    whole: Order
    start: int
    length: int

    def indices(self, key: int, positions: Indices) -> Indices:
        return self.whole.indices(key, positions + self.start)

    def describe(self) -> str:
        return f"window({self.start}, {self.length}) of {self.whole.describe()}"


class Listed(Order):
    """Given indices, as they stand or shuffled."""

    def __init__(self, values: Indices, shuffle: bool = False) -> None:
        self.length = len(values)
        self._values = values
        self._shuffle = shuffle

    def is_fixed(self) -> bool:
        return not self._shuffle

    def unshuffled(self) -> Listed:
        return Listed(self._values)

    def subset(self, positions: Indices) -> Listed:
        return Listed(self._values[positions], self._shuffle)

    def indices(self, key: int, positions: Indices) -> Indices:
        return self._values[permute(self.length, key, positions) if self._shuffle else positions]

    def describe(self) -> str:
        return f"listed({_digest(self._values)}, {self._shuffle})"


class Weighted(Order):
    """Independent draws in proportion to the weights."""

    def __init__(self, weights: NDArray[np.float64], length: int) -> None:
        self.length = length
        self._bounds = np.cumsum(weights / weights.max())
        self._bounds /= self._bounds[-1]

    def indices(self, key: int, positions: Indices) -> Indices:
        return np.searchsorted(self._bounds, _uniform(key, positions), side="right").astype(np.int64)

    def describe(self) -> str:
        return f"weighted({_digest(self._bounds)}, {self.length})"


class WeightedOnce(Order):
    """Weighted draws without replacement: rows sorted by an exponential draw divided by their weight."""

    def __init__(self, weights: NDArray[np.float64], length: int) -> None:
        self.length = length
        self._weights = weights
        self._last: tuple[int | None, Indices] = None, np.empty(0, np.int64)  # a key and its order

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightedOnce, (self._weights, self.length)

    def indices(self, key: int, positions: Indices) -> Indices:
        last_key, order = self._last
        if last_key != key:
            waits = -np.log1p(-_uniform(key, np.arange(len(self._weights))))
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                ranked = np.argsort(waits / self._weights, kind="stable")
            order = ranked[: self.length].astype(np.int64)
            self._last = key, order
        return order[positions]

    def describe(self) -> str:
        return f"weighted_once({_digest(self._weights)}, {self.length})"


class PerClass(Order):
    """`count` rows of each class, drawn with replacement, one class after another."""

    def __init__(self, labels: NDArray[Any], count: int, shuffle: bool) -> None:
        self._rows = np.argsort(labels, kind="stable").astype(np.int64)
        _, self._starts, self._sizes = np.unique(labels[self._rows], return_index=True, return_counts=True)
        self._count = count
        self._shuffle = shuffle
        self.length = count * len(self._sizes)

    def indices(self, key: int, positions: Indices) -> Indices:
        classes = positions // self._count
        if self._shuffle:
            classes = permute(len(self._sizes), combine(key, 1), classes)
        within = (_uniform(key, positions) * self._sizes[classes]).astype(np.int64)
        rows: Indices = self._rows[self._starts[classes] + within]
        return rows

    def describe(self) -> str:
        return f"per_class({_digest(self._rows)}, {_digest(self._sizes)}, {self._count}, {self._shuffle})"


@dataclass(frozen=True)
class Selection:
    """One shard's share of an order: every `num_shards`-th place, from `shard_id` on.

    Shards wrap round to equal length unless `exact`. `num_samples` limits each shard.
    """

    order: Order
    num_shards: int = 1
    shard_id: int = 0
    exact: bool = False
    num_samples: int | None = None

    @property
    def length(self) -> int:
        """Rows of this shard in one pass."""
        places = self.order.length - (self.shard_id if self.exact else 0)
        rows = max(0, -(-places // self.num_shards))
        return rows if self.num_samples is None else min(rows, self.num_samples)

    def positions(self, ordinals: Indices) -> Indices:
        """Places in the unsharded order. They are not wrapped, so no two rows of any shards share one."""
        return ordinals * self.num_shards + self.shard_id

    def indices(self, key: int, positions: Indices) -> Indices:
        """Dataset indices at places that `positions` gave."""
        return self.order.indices(key, positions % self.order.length) if len(positions) else positions

    def describe(self) -> str:
        shard = f"{self.shard_id}/{self.num_shards}"
        return f"{self.order.describe()} shard={shard} exact={self.exact} num_samples={self.num_samples}"


class Nested(Order):
    """An order over the rows that a child sampler has selected."""

    def __init__(self, outer: Order, inner: Selection) -> None:
        self.length = outer.length
        self._outer = outer
        self._inner = inner

    def indices(self, key: int, positions: Indices) -> Indices:
        ordinals = self._outer.indices(key, positions)
        return self._inner.indices(combine(key, 2), self._inner.positions(ordinals))

    def describe(self) -> str:
        return f"{self._outer.describe()} of [{self._inner.describe()}]"
