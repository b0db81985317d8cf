"""Counter-based randomness: a draw depends on its row's key, never on the chunk or the worker."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._seeding.epochs import running

Keys = NDArray[np.uint64]

_MASK = 2**64 - 1
_STEP = 0x9E3779B97F4A7C15
_A, _B = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_U = np.uint64


def scramble(values: Keys) -> Keys:
    """SplitMix64's finaliser: a bijection in which every input bit reaches every output bit."""
    x = values ^ (values >> _U(30))
    x *= _U(_A)
    x ^= x >> _U(27)
    x *= _U(_B)
    x ^= x >> _U(31)
    return x


def combine(*parts: int) -> int:
    """One 64-bit key from several integers, in order."""
    x = 0
    for part in parts:
        x = (x + _STEP + part) & _MASK
        x = (x ^ (x >> 30)) * _A & _MASK
        x = (x ^ (x >> 27)) * _B & _MASK
        x ^= x >> 31
    return x


def combine_each(numbers: NDArray[Any]) -> Keys:
    """`combine(number)` for each."""
    return scramble(numbers.astype(np.uint64) + _U(_STEP))


def nth_key(base: int, number: int) -> int:
    """A distinct key for each number. It is cheaper than `combine`, and less well mixed."""
    return (base + number * _STEP) & _MASK


def keyed(key: int, counters: NDArray[Any]) -> Keys:
    """The values of the stream named by `key`, at the given places."""
    return scramble(counters.astype(np.uint64) * _U(_STEP) + _U(key))


class Draws:
    """One random stream for each row of a chunk. Each call advances all of them equally."""

    def __init__(self, keys: Keys, used: int = 0) -> None:
        self.keys = keys
        self._used = used

    def __getitem__(self, rows: slice | NDArray[Any]) -> Draws:
        return Draws(self.keys[rows], self._used)

    def fork(self, salt: int) -> Draws:
        """Independent streams for the same rows."""
        return Draws(scramble(self.keys ^ _U(combine(salt))))

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Shape (rows, count), in [0, 1)."""
        steps = np.arange(self._used + 1, self._used + 1 + count, dtype=np.uint64) * _U(_STEP)
        self._used += count
        return (scramble(self.keys[:, None] + steps) >> _U(11)) * 2.0**-53


class _CurrentRow(threading.local):
    """Holds [key, generator or None] while a user's function runs on a row."""

    def __init__(self) -> None:
        self.row: list[Any] = [None, None]


current = _CurrentRow()
# The same for a coroutine, which shares its thread with other rows.
coroutine_row: ContextVar[list[Any] | None] = ContextVar("mdpipe_row", default=None)
_outside = np.random.default_rng()


def seed_outside(seed: int | None) -> None:
    """Seed the draws that are made outside any pipeline."""
    global _outside
    _outside = np.random.default_rng(seed)


def rng() -> np.random.Generator:
    """Return the random generator of the row being processed.

    Its draws depend on the seed, the op and the row alone. Outside a pipeline it is one
    generator for the process, seeded by `config.set_seed`.
    """
    cell = coroutine_row.get() or current.row
    key: int | None
    generator: np.random.Generator | None
    key, generator = cell
    if key is None:
        return _outside
    if generator is None:
        generator = np.random.default_rng(key)
        cell[:] = key, generator
        if (task := running.get()) is not None:
            task.drew = True
    return generator


def eager_draws() -> Draws:
    """Draws for one direct call of a built-in transform, inside a user's function or outside."""
    return Draws(np.array([rng().bit_generator.random_raw()], dtype=np.uint64))
