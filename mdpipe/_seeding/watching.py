"""Noticing whether some calls used a global generator, at no cost to the calls that do not.

A draw changes the generator's state. A call may also only read the state, or draw and then put it back,
so the three ways to read one are watched as well.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from mdpipe._seeding.generators import draw_from_opencv, engine, state_hash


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
_numpy: Any = np.random  # its stubs leave out the two functions that swap the global bit generator


def can_watch() -> bool:
    """Not if the user has replaced a global generator, nor inside another watch."""
    return type(random._inst) is random.Random and type(engine(np.random.mtrand._rand)) is np.random.MT19937


def next_draws() -> list[Any]:
    """They show whether a global generator has moved, and cost far less than a copy of its state."""
    torch = sys.modules.get("torch")
    in_torch = torch and state_hash(torch.default_generator.get_state())
    return [random.getrandbits(64), np.random.random(), in_torch, draw_from_opencv()]


class Watch:
    """Make one, make the calls, and `end` it. The first call finds the generators as `seed` leaves them."""

    def __init__(self, seed: Callable[[], None]) -> None:
        self._torch: Any = sys.modules.get("torch")
        self._own_bits = _numpy.get_bit_generator()
        _numpy.set_bit_generator(_bits)
        random._inst.__class__ = _WatchedRandom
        if self._torch is not None:
            self._torch.random.default_generator = _WatchedTorch(self._torch.default_generator)
        seed()
        self._before = next_draws()
        seed()
        self._reads = _Reads.count

    def end(self) -> bool:
        """Whether a generator was used."""
        used = _Reads.count != self._reads or next_draws() != self._before
        if self._torch is not None:
            self._torch.random.default_generator = self._torch.default_generator
        random._inst.__class__ = random.Random
        if _numpy.get_bit_generator() is _bits:
            _numpy.set_bit_generator(self._own_bits)
        return used
