"""What decides a sampler's order, as text: the generators that it may draw from, and its epoch."""

from __future__ import annotations

import base64
import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mdpipe._seeding.generators import get_state, global_generators, set_state_from_json
from mdpipe._seeding.tracking import GlobalTracker

if TYPE_CHECKING:
    from mdpipe.torch._loader import DataLoader

_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MAX_NESTING = 8

States = dict[str, str]


def as_text(states: Mapping[str, Any]) -> States:
    return {name: state if isinstance(state, str) else _text(state) for name, state in states.items()}


def _text(state: Any) -> str:
    if isinstance(state, torch.Tensor):
        return base64.b64encode(state.numpy().tobytes()).decode()
    return json.dumps(state, default=np.ndarray.tolist)


def _restore(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name, text in as_text(states).items():
        if (generator := generators.get(name)) is not None:
            in_torch = isinstance(generator, torch.Generator)
            set_state_from_json(generator, list(base64.b64decode(text)) if in_torch else json.loads(text))


def restore_globals(states: Mapping[str, Any]) -> None:
    _restore(global_generators(), states)


def samplers_of(loader: DataLoader[Any]) -> Iterator[Any]:
    """The sampler that gives the loader's batches, then each that it wraps."""
    holder = loader._index_sampler
    for _ in range(_MAX_NESTING):
        if holder is None:
            return
        yield holder
        inner = getattr(holder, "batch_sampler", None)
        holder = getattr(holder, "sampler", None) if inner is None else inner


class Generators:
    """The generators and epoch counters that a loader and its samplers hold."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._own: dict[str, Any] = {}
        self._with_epoch: dict[str, Any] = {}  # samplers that have an `epoch`
        for depth, holder in enumerate([loader, *samplers_of(loader)]):
            members = getattr(holder, "__dict__", {})
            if depth and isinstance(members.get("epoch"), int | np.integer):
                self._with_epoch[f"{depth}.epoch"] = holder
            for name, value in list(members.items()):
                seen = any(value is each for each in (*global_generators().values(), *self._own.values()))
                if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom) and not seen:
                    self._own[f"{depth}.{name}"] = value

    def epochs(self) -> States:
        return {name: str(int(sampler.epoch)) for name, sampler in self._with_epoch.items()}

    def own_states(self) -> States:
        return self.epochs() | {name: _text(get_state(generator)) for name, generator in self._own.items()}

    def restore(self, states: Mapping[str, str], between_epochs: bool = False) -> None:
        """Between epochs, a sampler that the caller has already set to a later epoch stays there."""
        for name, sampler in self._with_epoch.items():
            epoch = int(states.get(name, sampler.epoch))
            if epoch > sampler.epoch or (epoch < sampler.epoch and not between_epochs):
                if callable(getattr(sampler, "set_epoch", None)):
                    sampler.set_epoch(epoch)
                sampler.epoch = epoch
        _restore(global_generators() | self._own, states)

    @contextmanager
    def recording(self, into: list[States]) -> Iterator[None]:
        """Append the states from before the body: all of the loader's, and the global ones that it used."""
        own, tracker = self.own_states(), GlobalTracker()
        yield
        into.append(own | as_text(tracker.moved()))
