"""Noticing whether some calls used a global generator, at no cost to the calls that do not.

A draw changes the generator's state. A call may also only read the state, or draw and then put it back,
so the three ways to read one are watched as well.
"""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np

from mdpipe._ops.generators import draw_from_opencv, engine, seed_opencv, state_hash


class _Reads:
    count = 0


class _WatchedRandom(random.Random):
    @property
    def VERSION(self) -> int:  # type: ignore[override]
        """`getstate` reads this, under whatever name it was imported."""
        _Reads.count += 1
        return random.Random.VERSION


class MT19937(np.random.MT19937):
    """A state names its generator's class, so this one has the name of its base."""

    @property
    def state(self) -> Any:
        _Reads.count += 1
        return super().state

    @state.setter
    def state(self, value: Any) -> None:
        vars(np.random.MT19937)["state"].__set__(self, value)


class _WatchedTorch:
    """Stands where `torch.initial_seed`, `get_rng_state` and `fork_rng` look for the global generator."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Any:
        _Reads.count += 1
        return getattr(self._generator, name)


_bits = MT19937(0)


def can_watch() -> bool:
    """Not if the user has replaced a global generator, nor inside another watch."""
    return type(random._inst) is random.Random and type(engine(np.random.mtrand._rand)) is np.random.MT19937


class Watch:
    """Make one, seed the global generators with a key, `begin` with that key, make the calls, and `end`."""

    def __init__(self) -> None:
        self._torch: Any = sys.modules.get("torch")
        self._own_bits = np.random.get_bit_generator()
        np.random.set_bit_generator(_bits)
        random._inst.__class__ = _WatchedRandom
        if self._torch is not None:
            self._torch.random.default_generator = _WatchedTorch(self._torch.default_generator)

    def _states(self) -> list[Any]:
        torch = sys.modules.get("torch")
        ours = engine(np.random.mtrand._rand) is _bits
        states = [random.getstate(), ours and _bits.state, torch and torch.default_generator.get_state()]
        return [*map(state_hash, states), draw_from_opencv()]

    def begin(self, key: int) -> None:
        self._before = self._states()
        seed_opencv(key)
        self._reads = _Reads.count

    def end(self) -> bool:
        """Whether a generator was used."""
        used = _Reads.count != self._reads or self._states() != self._before
        if self._torch is not None:
            self._torch.random.default_generator = self._torch.default_generator
        random._inst.__class__ = random.Random
        if np.random.get_bit_generator() is _bits:
            np.random.set_bit_generator(self._own_bits)
        return used
