"""The random generators that a sampler may draw from, and their states as text."""

from __future__ import annotations

import base64
import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MAX_NESTING = 8

States = dict[str, str]


def _state(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return base64.b64encode(generator.get_state().numpy().tobytes()).decode()
    if isinstance(generator, random.Random):
        state: Any = generator.getstate()
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.bit_generator.state
    return json.dumps(state, default=np.ndarray.tolist)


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


class Generators:
    """A loader's own, which a saved state restores, and the global ones, which it only borrows."""

    def __init__(self, loader: Any) -> None:
        self._shared = {
            "torch": torch.default_generator,
            "random": random._inst,
            "numpy": np.random.mtrand._rand,
        }
        self._own: dict[str, Any] = {}
        holder = loader
        for depth in range(_MAX_NESTING):
            for name, value in getattr(holder, "__dict__", {}).items():
                seen = any(value is each for each in (*self._shared.values(), *self._own.values()))
                if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom) and not seen:
                    self._own[f"{depth}.{name}"] = value
            inner = getattr(holder, "batch_sampler", None)
            holder = getattr(holder, "sampler", None) if inner is None else inner

    def own_states(self) -> States:
        return {name: _state(generator) for name, generator in self._own.items()}

    def restore(self, states: Mapping[str, str]) -> None:
        for name, generator in (self._shared | self._own).items():
            if name in states:
                _set_state(generator, states[name])

    @contextmanager
    def recording(self, into: list[States]) -> Iterator[None]:
        """Appends what it takes to draw the same again."""
        own, shared = self.own_states(), {name: _state(each) for name, each in self._shared.items()}
        yield
        into.append(
            own | {name: state for name, state in shared.items() if state != _state(self._shared[name])}
        )
