"""A loader's state as plain data, and the checks that it is whole and belongs to this loader."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from logging import WARNING
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, dataloader

from mdpipe._ops.replay import has_state
from mdpipe._runtime.log import log
from mdpipe.dataset._state import checksum
from mdpipe.torch._counts import Auto
from mdpipe.torch._epochs import EpochStart, batch_size_of
from mdpipe.torch._generators import Generators, as_text
from mdpipe.torch._positions import EpochSnapshot, length_of, stateful_sampler, unpickled
from mdpipe.torch._reading import Bookmark

if TYPE_CHECKING:
    from mdpipe.torch._loader import DataLoader

VERSION = 2
_FIELDS_1 = ("version", "loader", "seeds", "position", "generators", "sampler", "dataset")
_FIELDS = (*_FIELDS_1, "rank", "streams")


def _rank() -> int:
    return int(dataloader._get_distributed_settings()[1])  # type: ignore[no-untyped-call,unused-ignore]


def _identity(loader: DataLoader[Any]) -> dict[str, Any]:
    streams = isinstance(loader.dataset, IterableDataset)
    return {
        "dataset kind": "iterable" if streams else "map-style",
        "dataset length": None if streams else length_of(loader.dataset),
        "batch_size": batch_size_of(loader),
        "number of replicas": getattr(loader.sampler, "num_replicas", None),
    }


def _checksum(state: Mapping[str, Any]) -> str:
    """It leaves out the states of the user's objects, which can be anything."""
    position: dict[str, Any] = dict(state["position"] or {}, sampler=None)
    position["workers"] = [
        {name: None if name in ("state", "earlier") else value for name, value in bookmark.items()}
        for bookmark in position.get("workers", ())
    ]
    return checksum([state["loader"], state["seeds"], state["generators"], position])


def _unless_failed(state: Any) -> Any:
    if isinstance(state, Exception):  # what `state_dict` raised, when it was called during the epoch
        raise state
    return state


def _plain(bookmark: Bookmark) -> dict[str, Any]:
    draws = [[number, as_text(states)] for number, states in bookmark.draws]
    return bookmark._asdict() | {"state": _unless_failed(bookmark.state), "draws": draws}


def write(loader: DataLoader[Any], at: EpochSnapshot | None) -> dict[str, Any]:
    """It reads the loader's objects only where `next` does not change them."""
    state: dict[str, Any] = dict.fromkeys(_FIELDS)
    state |= {"version": VERSION, "loader": _identity(loader), "rank": _rank()}
    streams = isinstance(loader.dataset, IterableDataset)
    bookmarks = [unpickled(each) for each in at.position.get("workers", ())] if at else []
    if at is not None and not at.finished:
        state["position"] = at.position | (
            {"workers": [_plain(each) for each in bookmarks]} if streams else {}
        )
    elif (sampler := stateful_sampler(loader._index_sampler)) is not None:
        state["sampler"] = sampler.state_dict()
    elif loader.persistent_workers and any(each.state or each.earlier for each in bookmarks):
        state["streams"] = [each.state or each.earlier for each in bookmarks]
    elif bookmarks and loader._replica is not None and (own := loader._replica.state()):
        state["streams"] = [own]
    if at is not None and (state["position"] or loader.persistent_workers):
        state["seeds"] = at.seeds
    if state["position"] is None or streams:
        state["generators"] = Generators(loader).own_states()
    if has_state(loader.dataset) and not streams:
        state["dataset"] = _unless_failed(at.dataset[0]) if at and at.dataset else loader.dataset.state_dict()
    return copy.deepcopy(state) | {"checksum": _checksum(state)}


def streams(state: Mapping[str, Any] | None) -> int | None:
    """How many copies of an iterable dataset a state is about."""
    copies = state and (state.get("streams") or (state["position"] or {}).get("workers"))
    return len(copies) if copies else None


def is_spent(loader: DataLoader[Any], state: Mapping[str, Any] | None) -> bool:
    """Whether it was saved after the last batch of a loader that has a length."""
    if state is None or (position := state["position"]) is None:
        return False
    return bool(sum(each["batches"] for each in position.get("workers", [position])) == length_of(loader))


def check(loader: DataLoader[Any], state: Any) -> dict[str, Any] | None:
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict from state_dict(), not {type(state).__name__}")
    if not state:
        return None
    if "version" not in state or "loader" not in state:
        raise ValueError("the state is not from the state_dict() of an mdpipe DataLoader, or is damaged")
    if state["version"] not in (1, VERSION):
        version = f"{state['version']!r:.40}"
        raise ValueError(f"the state's version is {version}, and this mdpipe reads up to {VERSION}")
    try:
        fields = _FIELDS_1 if state["version"] == 1 else _FIELDS
        own = {name: copy.deepcopy(state[name]) for name in (*fields, "checksum")}
        whole = own["checksum"] == _checksum(own)
    except (TypeError, ValueError, KeyError, AttributeError):
        whole = False
    if not whole:
        raise ValueError("the state is damaged: it does not match its checksum")
    copies = streams(own)
    fits = not copies or isinstance(loader.num_workers, Auto) or copies == max(loader.num_workers, 1)
    misfit = f"the state is from an iterable dataset shared among {copies} workers"
    if own["position"] is None:
        if not fits:
            log(WARNING, f"With num_workers={loader.num_workers}, the dataset's own state is lost: {misfit}")
        return own if fits else own | {"streams": None}
    for name, value in _identity(loader).items():
        if own["loader"][name] != value:
            raise ValueError(
                f"the state is from within an epoch whose {name} was {own['loader'][name]}, not {value}"
            )
    if not fits:
        raise ValueError(f"{misfit}, and cannot go on with num_workers={loader.num_workers}")
    return own


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no digests, no epochs of samplers, and nothing of a stream between epochs."""
    state = {"rank": _rank(), "streams": None} | copy.deepcopy(state)
    if (position := state["position"]) is not None and "workers" in position:
        position["workers"] = [Bookmark(**bookmark)._asdict() for bookmark in position["workers"]]
    elif position is not None:
        position.setdefault("digest", None)
    return state


def _for_another_rank(state: dict[str, Any]) -> None:
    """Lightning saves the first rank's state, and loads it on all. The count of batches holds for each."""
    places = state["position"].get("workers", [state["position"]])
    for place in places:
        place["digest"] = None
    if "workers" in state["position"]:
        log(
            WARNING,
            f"The iterable dataset goes on from the position of rank {state['rank']}, which cannot be "
            "checked here. If its state or its random order differs by rank, save and load each rank's own",
        )


def restore(loader: DataLoader[Any], state: dict[str, Any]) -> EpochStart:
    """Set what lives outside an epoch, and return what the iterator needs."""
    state = _upgraded(state)
    if state["position"] is not None and state["rank"] != _rank():
        _for_another_rank(state)
    Generators(loader).restore(state["generators"] or {}, between_epochs=True)
    for name, holder in (("sampler", stateful_sampler(loader._index_sampler)), ("dataset", loader.dataset)):
        if state[name] is not None and has_state(holder):
            holder.load_state_dict(state[name])
    seeds = state["seeds"] if state["position"] or loader.persistent_workers else None
    return EpochStart(seeds, state["position"], state["streams"])
