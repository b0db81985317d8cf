"""A dataset's items converted for a framework, some steps ahead of their use."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from logging import WARNING
from typing import Any, NamedTuple

import numpy as np

from mdpipe import config
from mdpipe._kernels.offload import Finish
from mdpipe._metrics.stats import Stats
from mdpipe._plan.settings import MAX_DEPTH
from mdpipe._runtime.log import log
from mdpipe._runtime.trainer.run import Position
from mdpipe._shm import promotion
from mdpipe._shm.bfloat import is_numeric
from mdpipe._util.checks import check_bool, check_int
from mdpipe.dataset._dataset import Dataset
from mdpipe.dataset._iterator import Iterator
from mdpipe.dataset._offload import offloaded, wants_offload

_VERSION = 1
_MAX_STEPS_AFTER = 32
_NEEDS = (
    "it must have one column, and end in Rescale, Normalize, ToTensor, HWC2CHW or a cast to a float. After "
    "it may come only a plain batch, shuffle, repeat, take, skip, rename, project, and maps of other columns"
)

Send = Callable[[Any], Callable[[], Any]]
"""Starts an item on its way, and returns what gives it once it is needed."""


@dataclass
class Unfinished:
    """An offloaded column's value, as it leaves the rings."""

    array: Any
    finish: Finish


def each_array(value: Any, convert: Callable[[Any], Any], *also: type) -> Any:
    """The same lists, tuples and dicts, with numeric arrays and values of the types `also` converted."""
    if promotion.is_masked(value) and np.ma.is_masked(value):
        raise TypeError("a tensor cannot keep a masked array's mask; map x.filled(value) first")
    if isinstance(value, np.ndarray | np.generic):
        return convert(np.asarray(value)) if is_numeric(value.dtype) else value
    if isinstance(value, dict):
        return {key: each_array(member, convert, *also) for key, member in value.items()}
    if isinstance(value, list | tuple):
        members = [each_array(member, convert, *also) for member in value]
        return getattr(type(value), "_make", type(value))(members)
    return convert(value) if isinstance(value, also) else value


class _Delivered(NamedTuple):
    position: Position
    steps_after: int = 0  # items delivered past it; only a state from an earlier release has any


class _ReadAhead(Iterator[Any]):
    """An iterator that is read ahead of its user, so its state is that of an earlier position."""

    def position(self) -> Position:
        return self._run.position()

    def state_at(self, position: Position) -> dict[str, Any]:
        return self._state.write(position)


class Batches:
    """A running pipeline whose items come in a framework's types. It is a context manager.

    Each `for` is a new epoch. Its processes end on `close`, or when it is dropped.
    """

    def __init__(
        self, dataset: Dataset, send: Send, prefetch: int, as_dict: bool, offloads: bool | str = False
    ) -> None:
        """`offloads`: whether `send` takes `Unfinished` values, or else why it cannot this time."""
        if not isinstance(dataset, Dataset):
            raise TypeError(f"dataset must be an mdpipe dataset, not {type(dataset).__name__}")
        self._dataset = dataset
        self._send = send
        self._prefetch = check_int("prefetch", prefetch, 0, MAX_DEPTH)
        check_bool("as_dict", as_dict)
        root, finishes = offloaded(dataset._node) if offloads is True else (dataset._node, {})
        if offloads and any(map(wants_offload, root.walk())):
            log(
                WARNING,
                f"A map with offload=True runs on the host: {_NEEDS if offloads is True else offloads}",
            )

        def convert(names: tuple[str, ...], row: tuple[Any, ...]) -> Any:
            values = [Unfinished(x, finishes[name]) if name in finishes else x for name, x in zip(names, row)]
            return dict(zip(names, values)) if as_dict else values

        self._iterator = _ReadAhead(root, config._snapshot(), None, convert)
        self._end_loop()

    def _end_loop(self, steps_after: int = 0) -> None:
        """End any `for` that is under way, and take the iterator's position as the one delivered."""
        self._delivered = _Delivered(self._iterator.position(), steps_after)
        self._loop: object = None  # a token for the `for` that is under way, or was broken off

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Generator[Any, None, None]:
        if self._loop is not None:
            self.set_epoch(self._delivered.position.epoch + 1)
        self._loop = loop = object()
        for _ in range(self._delivered.steps_after):
            next(self._iterator)
        ahead: deque[tuple[Callable[[], Any], Position] | BaseException] = deque()
        while True:
            while len(ahead) <= self._prefetch and not (ahead and isinstance(ahead[-1], BaseException)):
                ahead.append(self._fetch())
            first = ahead.popleft()
            if isinstance(first, StopIteration):
                self._end_loop()
                return
            if isinstance(first, BaseException):
                raise first
            arrive, position = first
            item = arrive()
            self._delivered = _Delivered(position)
            del first, arrive
            yield item
            if self._loop is not loop:
                raise RuntimeError("another loop or position has taken over from this loop")

    def _fetch(self) -> tuple[Callable[[], Any], Position] | BaseException:
        """An error waits its turn behind the good items."""
        try:
            return self._send(next(self._iterator)), self._iterator.position()
        except Exception as error:
            return error

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the pipeline's processes and free its memory. Items that you hold stay valid."""
        self._iterator.close()

    def stats(self) -> Stats:
        """A snapshot of the pools and rings."""
        return self._iterator.stats()

    def explain(self) -> str:
        """A table of what each op costs, and a verdict on what limits the pipeline."""
        return self._iterator.explain()

    def set_epoch(self, epoch: int) -> None:
        """Make the next `for` this epoch, counted from 0."""
        self._iterator.set_epoch(epoch)
        self._end_loop()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item delivered, not the last prefetched, as JSON-serialisable data."""
        position, steps_after = self._delivered
        return {
            "version": _VERSION,
            "iterator": self._iterator.state_at(position),
            "steps_after": steps_after,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` go on from a saved position."""
        if not isinstance(state, Mapping) or not {"version", "iterator", "steps_after"} <= state.keys():
            raise ValueError("the state is not from this class's state_dict(), or is damaged")
        if state["version"] != _VERSION:
            raise ValueError(
                f"the state's version is {state['version']!r:.40}, and this mdpipe reads {_VERSION}"
            )
        # Earlier releases saved a position now and then, and the count of items delivered since.
        steps = check_int("the state's steps_after", state["steps_after"], 0, _MAX_STEPS_AFTER)
        self._iterator.load_state_dict(state["iterator"])
        self._end_loop(steps)
