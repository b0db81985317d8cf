"""What decides a sampler's order, as text: the generators that it may draw from, and its epoch."""

from __future__ import annotations

import base64
import ctypes
import functools
import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MAX_NESTING = 8
_MT19937_BYTES = 625 * 4  # its words, and its place among them
_GLOBAL: dict[str, Any] = {
    "torch": torch.default_generator,
    "random": random._inst,
    "numpy": np.random.mtrand._rand,
}

States = dict[str, str]


def _raw(generator: Any) -> Any:
    """A state that is quick to take and to compare."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if legacy else generator.bit_generator.state
    return _comparable(state)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _comparable(each) for name, each in state.items()}
    return memoryview(state) if isinstance(state, np.ndarray) else state  # type: ignore[arg-type,unused-ignore]


@functools.lru_cache(maxsize=1)
def _numpy_state(memory: bytes) -> Any:
    return _raw(_GLOBAL["numpy"])


def _raw_global(name: str) -> Any:
    """NumPy is slow to give its state, so it is asked only when its memory has changed."""
    if name == "numpy" and type(bits := _GLOBAL["numpy"]._bit_generator) is np.random.MT19937:
        return _numpy_state(ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES))
    return _raw(_GLOBAL[name])


def as_text(states: Mapping[str, Any]) -> States:
    return {name: state if isinstance(state, str) else _text(state) for name, state in states.items()}


def _text(raw: Any) -> str:
    if isinstance(raw, bytes):
        return base64.b64encode(raw).decode()
    return json.dumps(raw, default=memoryview.tolist)


def _set_state(generator: Any, text: str) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        version, words, spare = json.loads(text)
        generator.setstate((version, tuple(words), spare))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(json.loads(text))
    else:
        generator.bit_generator.state = json.loads(text)


class GlobalStates:
    """Python's, NumPy's and torch's generators, as they are when this is made."""

    def __init__(self, exact: bool = False) -> None:
        """Unless `exact`, it can miss that NumPy has used up a spare normal number and drawn nothing else."""
        if exact:
            _numpy_state.cache_clear()
        self._raw = {name: _raw_global(name) for name in _GLOBAL}

    def drawn_from(self) -> dict[str, Any]:
        """The earlier states of those that have changed since, for `as_text`."""
        return {name: raw for name, raw in self._raw.items() if raw != _raw_global(name)}


def restore_globals(states: Mapping[str, Any]) -> None:
    for name, text in as_text(states).items():
        if name in _GLOBAL:
            _set_state(_GLOBAL[name], text)
            _numpy_state.cache_clear()  # its spare normal number lies outside that memory


def samplers_of(loader: Any) -> Iterator[Any]:
    """The one that gives the loader's batches, then each that it wraps."""
    holder = loader._index_sampler
    for _ in range(_MAX_NESTING):
        if holder is None:
            return
        yield holder
        inner = getattr(holder, "batch_sampler", None)
        holder = getattr(holder, "sampler", None) if inner is None else inner


class Generators:
    """A loader's own, which a saved state restores, and the global ones, which it only borrows."""

    def __init__(self, loader: Any) -> None:
        self._own: dict[str, Any] = {}
        self._counting: dict[str, Any] = {}  # samplers that have an `epoch`
        for depth, holder in enumerate([loader, *samplers_of(loader)]):
            members = getattr(holder, "__dict__", {})
            if depth and isinstance(members.get("epoch"), int | np.integer):
                self._counting[f"{depth}.epoch"] = holder
            for name, value in list(members.items()):
                seen = any(value is each for each in (*_GLOBAL.values(), *self._own.values()))
                if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom) and not seen:
                    self._own[f"{depth}.{name}"] = value

    def epochs(self) -> States:
        return {name: str(int(sampler.epoch)) for name, sampler in self._counting.items()}

    def own_states(self) -> States:
        return self.epochs() | {name: _text(_raw(generator)) for name, generator in self._own.items()}

    def restore(self, states: Mapping[str, str], between_epochs: bool = False) -> None:
        """Between epochs, a sampler that the caller has already set to a later epoch stays there."""
        for name, sampler in self._counting.items():
            epoch = int(states.get(name, sampler.epoch))
            if epoch > sampler.epoch or (epoch < sampler.epoch and not between_epochs):
                if callable(getattr(sampler, "set_epoch", None)):
                    sampler.set_epoch(epoch)
                sampler.epoch = epoch
        restore_globals(states)
        for name, generator in self._own.items():
            if name in states:
                _set_state(generator, states[name])

    @contextmanager
    def recording(self, into: list[States]) -> Iterator[None]:
        """Appends what it takes to draw the same again."""
        own, shared = self.own_states(), GlobalStates(exact=True)
        yield
        into.append(own | as_text(shared.drawn_from()))
