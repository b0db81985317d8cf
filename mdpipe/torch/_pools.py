"""A DataLoader's pipeline: what its arguments call for, and keeping it from one epoch to the next."""

from __future__ import annotations

import multiprocessing
import os
import time
import types
import weakref
from collections.abc import Callable
from collections.abc import Iterator as Items
from dataclasses import dataclass, replace
from typing import Any

from mdpipe import config
from mdpipe._ops.seeding import reachable
from mdpipe._plan.cursor import Cursor
from mdpipe._plan.graph import MAX_DEPTH, Kind, Node, Settings
from mdpipe._runtime import limits
from mdpipe._transport import objects
from mdpipe.dataset import Iterator
from mdpipe.torch._parcels import Parcel, unwrap
from mdpipe.torch._reading import Recipe

_FEED_INDICES = 1024  # asked of the sampler at a time
_FEED_BATCHES = (16, 256)
_MAX_AUTO_STREAMS = 8  # each is a whole copy of the dataset, with its buffers


class Auto(int):
    """`num_workers="auto"`, as a number for the frameworks that compare it with one, and copy it."""

    def __repr__(self) -> str:
        return "'auto'"

    def __eq__(self, other: object) -> bool:
        return other == "auto" if isinstance(other, str) else int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def _functions(code: list[Any]) -> Items[types.FunctionType]:
    classes: set[type] = set()
    for value in reachable(code):
        if isinstance(value, types.FunctionType):
            yield value
        classes.update(type(value).__mro__)
    for cls in classes:  # a library's, too
        yield from (each for each in vars(cls).values() if isinstance(each, types.FunctionType))


def _shards_itself(code: list[Any]) -> bool:
    """Whether its code asks how many workers there are. A wrong no costs speed alone."""
    return any({"get_worker_info", "num_workers"} <= set(f.__code__.co_names) for f in _functions(code))


def auto_streams(code: list[Any]) -> int:
    settings = config._snapshot()
    cores = limits.detect(settings.cpu_budget, settings.memory_budget, settings.local_ranks).cores
    return min(max(1, int(cores)), _MAX_AUTO_STREAMS) if _shards_itself(code) else 1


@dataclass(frozen=True)
class Shape:
    """What a pipeline is started with. When this changes, so must the pipeline."""

    settings: Settings
    workers: int
    depth: int

    @classmethod
    def of(cls, loader: Any, workers: int, streams: bool) -> Shape:
        auto, context = isinstance(loader.num_workers, Auto), loader.multiprocessing_context
        method = (
            context.get_start_method()
            if context is not None
            else multiprocessing.get_start_method(allow_none=True)
            or multiprocessing.get_all_start_methods()[0]
        )
        settings = config._snapshot()
        settings = replace(
            settings,
            seed=0,  # each epoch brings its own
            autotune=settings.autotune or auto,
            ordered=bool(loader.in_order),
            error_mode="return",
            start_method="fork" if method == "fork" else "spawn",
        )
        # The batches being made come on top of the depth.
        ahead = loader.prefetch_factor or 2
        depth = ahead if streams or auto else (ahead - 1) * workers + 1
        return cls(settings, workers, min(depth, MAX_DEPTH))


class _Feed:
    items: Callable[[], Items[Any]]

    def __call__(self, pass_id: Any) -> Items[Any]:
        return self.items()


class Pools:
    def __init__(self, shape: Shape, recipe: Recipe, ops: list[Any]) -> None:
        self.shape = shape
        self.user: object = None  # stands for the epoch that is running on it
        self._reader: Callable[[], Any] = lambda: None
        self._streams = recipe.streams
        self._feed = _Feed()
        self._passes = 0
        self._pid = os.getpid()
        for value in reachable(recipe.user_code()):  # so that a batch has the trainer's own classes
            if isinstance(value, type) and (value.__module__ == "__main__" or "<" in value.__qualname__):
                objects.share_class(value)
        self.iterator = Iterator(self._graph(recipe, ops), shape.settings, None, lambda names, row: row)
        self._run = self.iterator._run
        self._run.lookahead = False  # the next epoch's sampler, seed and dataset are not known yet

    def _graph(self, recipe: Recipe, ops: list[Any]) -> Node:
        shape = self.shape
        params = {"dataset": type(recipe.dataset).__name__, "batch_size": recipe.batch_size}
        common: dict[str, Any] = {"params": params, "depth": shape.depth}
        if not recipe.streams:
            fed = min(max(_FEED_INDICES // recipe.batch_size, _FEED_BATCHES[0]), _FEED_BATCHES[1])
            return Node(
                Kind.INDEXED,
                "DataLoaderOp",
                (),
                ops[0],
                fed=fed,
                feed=self._feed,
                workers=shape.workers,
                **common,
            )
        copies = tuple(
            Node(Kind.BLOCKS, "DataLoaderOp", (), op, count=1, exact=False, sequential=True, **common)
            for op in ops
        )
        return Node(Kind.INTERLEAVE, "InterleaveOp", copies, exact=False)

    def fits(self, shape: Shape) -> bool:
        return shape == self.shape and not self._run.closed and self._pid == os.getpid()

    def claim(self, reader: Any) -> object:
        self.user, self._reader = object(), weakref.ref(reader)
        return self.user

    def is_streaming(self) -> bool:
        """Whether somebody may still want the rest of a stream, which could be dear to find again."""
        reader = self._reader() if self._streams and self.user is not None else None
        return reader is not None and reader.progress.position.steps and not reader.progress.position.finished

    def close(self) -> None:
        self.user = None
        self.iterator.close()

    def reship(self, ops: list[Any]) -> None:
        self._run.guarded(lambda: self._run.backend.reship(ops))

    def begin(self, seed: int, items: Callable[[], Items[Any]], new_epoch: bool) -> None:
        self._feed.items = items
        self._passes += new_epoch
        epoch = max(self._passes - 1, 0)
        self._run.move_to(Cursor(seed, epoch, 0, {}), epoch)

    def receive(self, wait_s: float | None) -> Parcel | None:
        """None at the end of the epoch. Raises Overdue, and loses nothing by it."""
        self._run.backend.deadline = None if wait_s is None else time.monotonic() + wait_s
        while (row := self._run.next()) is not None:
            if (parcel := unwrap(row)).number >= 0:
                return parcel
        return None
