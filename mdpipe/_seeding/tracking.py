"""Noticing that the global generators have moved, without disturbing them, cheaply enough for every batch.

Python and NumPy build a state word by word, which takes far longer than to compare the memory that holds it.
So that memory is compared as opaque bytes, and a state is asked for only after it has changed.
"""

from __future__ import annotations

import _random
import ctypes
import random
from typing import Any

import numpy as np

from mdpipe._seeding.generators import get_state, global_generators, global_states, state_hash

_MT19937_BYTES = 625 * 4  # its words, and its place among them


def _view(address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * size).from_address(address)


def _fields(value: object, c_class: type) -> ctypes.Array[ctypes.c_char]:
    """A live view of the C fields of an object that is never freed. In CPython its id is its address."""
    return _view(id(value) + object.__basicsize__, c_class.__basicsize__ - object.__basicsize__)


class GlobalTracker:
    """Follows the global generators of Python, NumPy and torch, which must have been imported."""

    def __init__(self) -> None:
        self._generators = global_generators()
        self._python = _fields(random._inst, _random.Random)
        # NumPy keeps its spare normal number here, apart from the words of its bit generator.
        self._numpy = _fields(self._generators["numpy"], np.random.RandomState)
        self._bits = self._generators["numpy"]._bit_generator
        plain = type(self._bits) is np.random.MT19937
        self._words = _view(self._bits.ctypes.state_address, _MT19937_BYTES) if plain else None
        self._memory = self._read_memory()
        self._states = global_states()

    def _read_memory(self) -> dict[str, object]:
        numpy, in_torch = self._generators["numpy"], self._generators["torch"].get_state()
        words = self._words if numpy._bit_generator is self._bits else None
        return {
            "torch": ctypes.string_at(in_torch.data_ptr(), in_torch.nbytes),
            "random": (self._python.raw, random._inst.gauss_next),  # type: ignore[attr-defined]
            "numpy": state_hash(get_state(numpy)) if words is None else (self._numpy.raw, words.raw),
        }

    def moved(self) -> dict[str, Any]:
        """By name, the earlier state of each generator that has moved since the last call."""
        before, self._memory = self._memory, self._read_memory()
        if before == self._memory:
            return {}
        earlier = {name: self._states[name] for name in before if before[name] != self._memory[name]}
        for name in earlier:
            self._states[name] = get_state(self._generators[name])
        return earlier
