"""What a DataLoader does with its dataset, in a worker or in the trainer."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from itertools import islice
from logging import INFO
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from mdpipe._ops import replay
from mdpipe._ops.replay import has_state
from mdpipe._plan.errors import Fatal
from mdpipe._runtime.log import log
from mdpipe._seeding.tracking import GlobalTracker
from mdpipe.torch._generators import restore_globals

_MAX_DEPTH = 12
_SAMPLE_LEAVES = 32
_OPENING = -1  # in place of a batch's number: the call of `iter`
_END = object()
_LEAVES = (str, bytes, int, float, np.ndarray, np.generic)

OwnState = dict[str, Any]
"""The user's states, by who holds them: the "dataset", its "iterator", or "both" if these are one object."""

DrawingBatches = Sequence[tuple[int, dict[str, Any]]]
"""For batches that used a global generator: the batch's number, and the states of those from before it."""


def states_of(holders: Mapping[str, Any]) -> OwnState | None:
    if not holders:
        return None
    return {name: copy.deepcopy(holder.state_dict()) for name, holder in holders.items()}


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """The numbers, text and arrays in a value of any structure."""
    parts: Any = ()
    if isinstance(value, _LEAVES):
        yield value
    elif isinstance(value, torch.Tensor):
        with suppress(RuntimeError, TypeError):  # NumPy has nothing like it
            yield (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    elif isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, (list, tuple)):
        parts = value
    elif is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in fields(value)]
    elif hasattr(type(value), "__array_interface__"):  # a PIL image
        yield np.asarray(value)
    else:
        parts = [each for name, each in getattr(value, "__dict__", {}).items() if not name.startswith("_")]
    for part in parts if depth < _MAX_DEPTH else ():
        yield from _leaves(part, depth + 1)


def digest_of(value: Any, running: int = 0, most: int | None = _SAMPLE_LEAVES) -> int:
    return replay.digest([value] if isinstance(value, _LEAVES) else islice(_leaves(value), most), running)


@dataclass(frozen=True, eq=False)
class LoaderArgs:
    """A loader's arguments, as its workers need them."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int
    drop_last: bool
    worker_init_fn: Callable[[int], None] | None

    @property
    def streams(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @cached_property
    def singly(self) -> bool:
        """Whether a batch takes a call of `__getitem__` for each sample."""
        return self.batched and not getattr(self.dataset, "__getitems__", None)

    @property
    def stacks(self) -> bool:
        return self.batched and self.collate_fn is default_collate

    def user_code(self) -> list[Any]:
        return [self.dataset, self.collate_fn, self.worker_init_fn]


class Bookmark(NamedTuple):
    """How far one copy of an iterable dataset has been delivered. States from a worker are pickled."""

    batches: int = 0
    state: Any = None  # its OwnState after the last of those batches
    ended: bool = False
    earlier: Any = None  # its OwnState before this pass
    digest: int | None = None  # of those batches, where there is no state
    draws: DrawingBatches = ()  # only where it is read in the trainer


class Replica:
    """One copy of an iterable dataset, over all of its passes.

    Some datasets, Hugging Face's among them, keep a loaded state and start every later pass from it.
    That shows at a later pass's first sample, and the state from before the load then undoes it.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._name = "dataset"  # or "both"
        self._before_load: OwnState | None = None
        self._resumed_at: int | None = None  # the digest of its state after a resumed pass's first sample

    def state(self) -> OwnState | None:
        """Outside a pass. None if it has no state, or none until it has been opened."""
        with suppress(Exception):
            return {self._name: copy.deepcopy(self.dataset.state_dict())} if has_state(self.dataset) else None
        return None

    def open(self, state: OwnState) -> Iterator[Any]:
        """The dataset gets its state before `iter` and its iterator after it, as in torchdata."""
        dataset = self.dataset
        if "dataset" in state:
            self._load(state["dataset"])
        items = iter(dataset)
        self._name = "both" if items is dataset else "dataset"
        if "iterator" in state:
            items.load_state_dict(copy.deepcopy(state["iterator"]))
        if "both" in state:
            self._load(state["both"])
            if not self._is_at(state["both"]):  # it puts a loaded state to use in `__iter__`
                iter(dataset)
        if items is dataset and state and not self._is_at(wanted := next(iter(state.values()))):
            self._load(wanted)
        return items

    def carry_over(self, state: OwnState | None) -> None:
        """Leave the dataset as an earlier pass did."""
        if state and "both" in state:
            self.open(state)
        elif state and "dataset" in state:
            self._load(state["dataset"])

    def _load(self, state: Any) -> None:
        self._before_load = self._before_load or self.state()
        self.dataset.load_state_dict(copy.deepcopy(state))

    def _state_digest(self) -> int:
        return digest_of(self.dataset.state_dict(), most=None)

    def _is_at(self, state: Any) -> bool:
        return self._state_digest() == digest_of(state, most=None)

    def rewinds(self, resumed: bool, empty: bool) -> bool:
        """Called after a pass's first sample. True if it began at the wrong place, and must be reopened."""
        if self._before_load is None:
            return False
        if resumed:
            self._resumed_at = None if empty else self._state_digest()
            return False
        if not empty and self._state_digest() != self._resumed_at:
            return False
        (state,), self._before_load = self._before_load.values(), None
        name = type(self.dataset).__name__
        log(INFO, f"{name} would begin this epoch at the position that was loaded, so it is rewound")
        self.dataset.load_state_dict(state)
        return True


class Stream:
    """One pass over an iterable dataset, in batches that are not yet collated."""

    def __init__(
        self, args: LoaderArgs, replica: Replica, bookmark: Bookmark, in_trainer: bool = False
    ) -> None:
        """Opened at the bookmark's state. Without one it is at its start, and `replay` must follow."""
        self.ended = bookmark.ended
        self.samples = 0
        self.batches = 0  # read since it was opened
        self.digest = 0  # of those batches
        self._args = args
        self._replica = replica
        self._bookmark = bookmark
        self._draws: dict[int, dict[str, Any]] = dict(bookmark.draws)
        self._resumed = bool(bookmark.state)
        self._first = True
        if not bookmark.state or bookmark.ended:
            replica.carry_over(bookmark.state or bookmark.earlier)
        restore_globals(self._draws.get(_OPENING, {}))
        self._tracker = GlobalTracker()
        self._items: Any = iter(()) if bookmark.ended else replica.open(bookmark.state or {})
        dataset = args.dataset
        holders = (
            {"both": dataset} if self._items is dataset else {"dataset": dataset, "iterator": self._items}
        )
        self._holders: dict[str, Any] = {
            name: holder for name, holder in holders.items() if has_state(holder)
        }
        # The trainer draws from the global generators too, so a replay needs to be given their states.
        self._records_draws = in_trainer and not self._holders
        if self._records_draws and (drawn := self._tracker.moved()):
            self._draws[_OPENING] = drawn

    def state(self) -> OwnState | None:
        return self._bookmark.state if self._bookmark.ended else states_of(self._holders)

    def check(self) -> int | None:
        """The digest that a replay must arrive at. None if the stream has a state, and needs no replay."""
        return None if self._holders else self.digest

    def draws(self) -> DrawingBatches:
        return tuple(self._draws.items())

    def _first_sample(self) -> Any:
        sample = next(self._items, _END)
        self._first = False
        if self._replica.rewinds(self._resumed, sample is _END):
            self._items = self._replica.open({})
            if "iterator" in self._holders:
                self._holders["iterator"] = self._items
            sample = next(self._items, _END)
        return sample

    def next(self, keep: Callable[[Any], Any] | None = None) -> list[Any] | None:
        """A batch's samples, each passed through `keep` as it is made, or None at the end."""
        if self.ended:
            return None
        size, digest = self._args.batch_size, 0
        samples: list[Any] = []
        number, self.batches = self.batches, self.batches + 1
        if self._records_draws:
            self._tracker.moved()  # the trainer's own draws since the last batch
        for place in range(size):
            sample = self._first_sample() if self._first else next(self._items, _END)
            if sample is _END:
                self.ended = True
                break
            if place == 0 or place == size - 1:  # now, since it may be a buffer that is filled again
                digest = digest_of(sample, digest)
            samples.append(sample if keep is None else keep(sample))
            self.samples += 1
        if self._records_draws and (drawn := self._tracker.moved()):
            # Keep the first two, which may decide the order, and the latest, from which the digest counts.
            self._draws = dict(list(self._draws.items())[:2]) | {number: drawn}
        if number in self._draws:
            self.digest = 0
        if not samples or (self.ended and self._args.drop_last):
            return None
        self.digest = zlib.crc32(digest.to_bytes(4, "little"), self.digest)
        return samples

    def replay(self, read: Callable[[], Any]) -> None:
        """Go to the bookmark by reading up to it, where no state has led there."""
        bookmark = self._bookmark
        if not bookmark.state and not bookmark.ended:
            recording, self._records_draws = self._records_draws, False
            self.skip(bookmark.batches, bookmark.digest, read)
            self._records_draws = recording

    def skip(self, batches: int, digest: int | None, read: Callable[[], Any]) -> None:
        """Pass over batches that were delivered, or whose errors were, with `read` for `next`."""
        for _ in range(batches):
            restore_globals(self._draws.get(self.batches, {}))
            try:
                ended = read() is None
            except Exception:
                continue
            if ended:
                raise Fatal(
                    f"it ended before the {batches} batches that it gave before, so its place cannot be "
                    "found; give it state_dict and load_state_dict"
                )
        if batches and digest not in (None, self.digest):
            raise Fatal(f"{replay.OTHER_ROWS}; seed it, or give it state_dict and load_state_dict")
