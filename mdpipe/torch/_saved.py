"""A loader's state as plain data, and the checks that it is whole and belongs to this loader."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from mdpipe.torch._epochs import Progress
from mdpipe.torch._generators import Generators
from mdpipe.torch._pools import Auto
from mdpipe.torch._positions import length_of, stateful_sampler
from mdpipe.torch._reading import has_state

VERSION = 1
_FIELDS = ("version", "loader", "seeds", "position", "generators", "sampler", "dataset")


def _identity(loader: Any) -> dict[str, Any]:
    streams = isinstance(loader.dataset, IterableDataset)
    return {
        "dataset kind": "iterable" if streams else "map-style",
        "dataset length": None if streams else length_of(loader.dataset),
        "batch_size": loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
        "number of replicas": getattr(loader.sampler, "num_replicas", None),
    }


def _checksum(state: Mapping[str, Any]) -> str:
    """It leaves out the states of the user's objects, which can be anything."""
    position: dict[str, Any] = dict(state["position"] or {}, sampler=None)
    position["workers"] = [dict(mark, state=None) for mark in position.get("workers", ())]
    ours = [state["loader"], state["seeds"], state["generators"], position]
    return hashlib.sha256(json.dumps(ours, sort_keys=True).encode()).hexdigest()[:16]


def write(loader: Any, progress: Progress | None) -> dict[str, Any]:
    state: dict[str, Any] = dict.fromkeys(_FIELDS) | {"version": VERSION, "loader": _identity(loader)}
    if progress is not None and not progress.position.finished:
        state["position"] = progress.position.save()
    elif (sampler := stateful_sampler(loader._index_sampler)) is not None:
        state["sampler"] = copy.deepcopy(sampler.state_dict())
    if progress is not None and (state["position"] or loader.persistent_workers):
        state["seeds"] = {name: getattr(progress, name) for name in ("base_seed", "shared_seed", "passes")}
    if state["position"] is None or isinstance(loader.dataset, IterableDataset):
        state["generators"] = Generators(loader).own_states()
    if has_state(loader.dataset) and not isinstance(loader.dataset, IterableDataset):
        state["dataset"] = copy.deepcopy(loader.dataset.state_dict())
    return state | {"checksum": _checksum(state)}


def streams(state: Mapping[str, Any] | None) -> int | None:
    """How many copies of an iterable dataset a state is about."""
    position = state and state["position"]
    return len(position["workers"]) if position and "workers" in position else None


def is_spent(loader: Any, state: Mapping[str, Any] | None) -> bool:
    """Whether it was saved after the last batch of a loader that has a length."""
    if state is None or (position := state["position"]) is None:
        return False
    return bool(sum(each["batches"] for each in position.get("workers", [position])) == length_of(loader))


def check(loader: Any, state: Any) -> dict[str, Any] | None:
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict from state_dict(), not {type(state).__name__}")
    if not state:
        return None
    if "version" not in state or "loader" not in state:
        raise ValueError("the state is not from the state_dict() of an mdpipe DataLoader, or is damaged")
    if state["version"] != VERSION:
        raise ValueError(f"the state's version is {state['version']!r:.40}, and this mdpipe reads {VERSION}")
    try:
        own = {name: copy.deepcopy(state[name]) for name in (*_FIELDS, "checksum")}
        whole = own["checksum"] == _checksum(own)
    except (TypeError, ValueError, KeyError):
        whole = False
    if not whole:
        raise ValueError("the state is damaged: it does not match its checksum")
    if own["position"] is None:
        return own
    for name, value in _identity(loader).items():
        if own["loader"][name] != value:
            raise ValueError(
                f"the state is from within an epoch whose {name} was {own['loader'][name]}, not {value}"
            )
    copies = streams(own)
    if copies and not isinstance(loader.num_workers, Auto) and copies != max(loader.num_workers, 1):
        raise ValueError(
            f"the state is from an iterable dataset shared among {copies} workers, and cannot go on "
            f"with num_workers={loader.num_workers}"
        )
    return own


def restore(loader: Any, state: dict[str, Any]) -> dict[str, Any] | None:
    """Set what lives outside an epoch, and return what the iterator needs, if it needs anything."""
    Generators(loader).restore(state["generators"] or {})
    for name, holder in (("sampler", stateful_sampler(loader._index_sampler)), ("dataset", loader.dataset)):
        if state[name] is not None and has_state(holder):
            holder.load_state_dict(copy.deepcopy(state[name]))
    if state["position"] is None and not (state["seeds"] and loader.persistent_workers):
        return None
    return {**state["seeds"], "position": copy.deepcopy(state["position"])}
