"""A dataset's items converted for a framework, some steps ahead of their use."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Mapping
from typing import Any

import numpy as np

from mdpipe._metrics.stats import Stats
from mdpipe._plan.checks import check_bool, check_int
from mdpipe._plan.cursor import Cursor
from mdpipe._plan.graph import MAX_DEPTH
from mdpipe.dataset._dataset import Dataset

_VERSION = 1
_MARK_EVERY = 32  # steps; a position costs milliseconds behind a large shuffle buffer

Send = Callable[[Any], Callable[[], Any]]
"""Starts an item on its way, and returns what gives it once it is needed."""


def each_array(value: Any, convert: Callable[[Any], Any], *also: type) -> Any:
    """The same lists, tuples and dicts, with numeric arrays and values of the types `also` converted."""
    if isinstance(value, np.ndarray | np.generic):
        return convert(np.asarray(value)) if value.dtype.kind in "biufc" else value
    if isinstance(value, dict):
        return {key: each_array(member, convert, *also) for key, member in value.items()}
    if isinstance(value, list | tuple):
        members = [each_array(member, convert, *also) for member in value]
        return getattr(type(value), "_make", type(value))(members)
    return convert(value) if isinstance(value, also) else value


class Batches:
    """A running pipeline whose items come in a framework's types. It is a context manager.

    Each `for` is a new epoch. Its processes end on `close`, or when it is dropped.
    """

    def __init__(self, dataset: Dataset, send: Send, prefetch: int, as_dict: bool) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"dataset must be an mdpipe dataset, not {type(dataset).__name__}")
        self._dataset = dataset
        self._send = send
        self._prefetch = check_int("prefetch", prefetch, 0, MAX_DEPTH)
        make = (
            dataset.create_dict_iterator if check_bool("as_dict", as_dict) else dataset.create_tuple_iterator
        )
        self._iterator = make(output_numpy=True)
        self._run = self._iterator._run
        self._loop: object = None  # stands for the `for` that is under way, or was broken off
        self._go_to(self._run.cursor(), 0)

    def _go_to(self, mark: Cursor, steps: int) -> None:
        """The position is a cursor and a count of steps after it, since the run itself is further on."""
        self._mark, self._steps, self._loop = mark, steps, None

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Generator[Any, None, None]:
        if self._loop is not None:
            self.set_epoch(self._mark.epoch + 1)
        self._loop = loop = object()
        for _ in range(self._steps):
            next(self._iterator)
        ahead: deque[tuple[Callable[[], Any], Cursor | None] | BaseException] = deque()
        while True:
            while len(ahead) <= self._prefetch and not (ahead and isinstance(ahead[-1], BaseException)):
                ahead.append(self._fetch())
            first = ahead.popleft()
            if isinstance(first, StopIteration):
                self._go_to(self._run.cursor(), 0)
                return
            if isinstance(first, BaseException):
                raise first
            item = first[0]()
            self._mark, self._steps = (first[1], 0) if first[1] else (self._mark, self._steps + 1)
            del first
            yield item
            if self._loop is not loop:
                raise RuntimeError("another loop or position has taken over from this loop")

    def _fetch(self) -> tuple[Callable[[], Any], Cursor | None] | BaseException:
        """An error waits its turn behind the good items."""
        try:
            arrive = self._send(next(self._iterator))
        except Exception as error:
            return error
        due = self._run.step % _MARK_EVERY == 0
        return arrive, self._run.cursor() if due else None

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
        self._go_to(self._run.cursor(), 0)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item delivered, not the last prefetched, as JSON-serialisable data."""
        state = self._iterator._state.write(self._mark, self._run.origin)
        return {"version": _VERSION, "iterator": state, "steps_after": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` go on from a saved position."""
        if not isinstance(state, Mapping) or not {"version", "iterator", "steps_after"} <= state.keys():
            raise ValueError("the state is not from this class's state_dict(), or is damaged")
        if state["version"] != _VERSION:
            raise ValueError(
                f"the state's version is {state['version']!r:.40}, and this mdpipe reads {_VERSION}"
            )
        steps = check_int("the state's steps_after", state["steps_after"], 0, _MARK_EVERY)
        self._iterator.load_state_dict(state["iterator"])
        self._go_to(self._run.cursor(), steps)
