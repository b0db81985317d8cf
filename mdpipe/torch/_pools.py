"""A DataLoader's pipeline: what its arguments call for, and keeping it from one epoch to the next."""

from __future__ import annotations

import multiprocessing
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils import data

from mdpipe import config
from mdpipe._ops.counting import InterleaveOp
from mdpipe._plan.plan import Calls, PoolSize
from mdpipe._plan.settings import MAX_DEPTH, Settings
from mdpipe._schedule.resume import Cursor
from mdpipe._seeding.seeder import reachable
from mdpipe._shm import objects
from mdpipe.dataset import _launch
from mdpipe.dataset._graph import Node
from mdpipe.torch._counts import Auto
from mdpipe.torch._generators import samplers_of
from mdpipe.torch._parcels import PASSES_TURN, Parcel, unwrap
from mdpipe.torch._reading import LoaderSpec

_FEED_INDICES = 1024  # asked of the sampler at a time
_FEED_OVERLAPPED_INDICES = 16384
_FEED_BATCHES = (16, 256)
_SETTLED_SAMPLERS = (  # their order is settled when they are opened, so reading far ahead changes nothing
    data.BatchSampler, data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler,
    data.WeightedRandomSampler, data.DistributedSampler, range, tuple,
)  # fmt: skip


@dataclass(frozen=True)
class Shape:
    """What a pipeline is started with. When this changes, so must the pipeline."""

    settings: Settings
    workers: int
    depth: int
    lead: int | None  # the most batches that the sampler is read ahead; None: no limit of its own
    calls: Calls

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
            from_loader=True,
            autotune_implied=auto and not settings.autotune,
            ordered=bool(loader.in_order),
            error_mode="return",
            start_method="fork" if method == "fork" else "spawn",
        )
        # The batches being made come on top of the depth.
        ahead = loader.prefetch_factor or 2
        depth = ahead if streams or auto else (ahead - 1) * workers + 1
        settled = all(type(sampler) in _SETTLED_SAMPLERS for sampler in samplers_of(loader))
        lead = None if streams or settled or settings.autotune or loader.concurrency else ahead * workers
        return cls(settings, workers, min(depth, MAX_DEPTH), lead, Calls(loader.concurrency, loader.retries))


class _Feed:
    items: Callable[[], Iterator[Any]]

    def __init__(self, lead: int | None) -> None:
        self.lead = lead

    def __call__(self, pass_id: Any) -> Iterator[Any]:
        return self.items()


class Pools:
    def __init__(self, shape: Shape, recipe: LoaderSpec, ops: list[Any]) -> None:
        self.shape = shape
        self.user: object = None  # stands for the epoch that is running on it
        self._reader: Callable[[], Any] = lambda: None
        self._streams = recipe.streams
        self._feed = _Feed(shape.lead)
        self._passes = 0
        self._pid = os.getpid()
        for value in reachable(recipe.user_code()):  # so that a batch has the trainer's own classes
            if isinstance(value, type) and (value.__module__ == "__main__" or "<" in value.__qualname__):
                objects.share_class(value)
        # The next epoch's sampler, seed and dataset are not known yet, so there is no lookahead.
        self.run = _launch.start(self._graph(recipe, ops), shape.settings, None, lookahead=False)
        self._close = weakref.finalize(self, self.run.close)

    def _graph(self, recipe: LoaderSpec, ops: list[Any]) -> Node:
        shape = self.shape
        params = {"dataset": type(recipe.dataset).__name__, "batch_size": recipe.batch_size}
        if recipe.streams:
            copies = (Node("DataLoaderOp", op, params=params, pool=PoolSize(depth=shape.depth)) for op in ops)
            return Node("InterleaveOp", InterleaveOp(), tuple(copies))
        ask_for = min(max(_FEED_INDICES // recipe.batch_size, _FEED_BATCHES[0]), _FEED_BATCHES[1])
        calls = shape.calls
        if calls.concurrency is not None:  # a task must hold several rounds of rows
            ask_for = _FEED_OVERLAPPED_INDICES // recipe.batch_size + 1
            singly = recipe.batched and not getattr(recipe.dataset, "__getitems__", None)
            calls = calls._replace(per_unit=recipe.batch_size if singly else 1)
        op = replace(ops[0], ask_for=ask_for if shape.lead is None else min(ask_for, -(-shape.lead // 2)))
        return Node(
            "DataLoaderOp",
            op,
            params=params,
            pool=PoolSize(shape.workers, shape.depth),
            sampler=self._feed,
            calls=calls,
        )

    def fits(self, shape: Shape) -> bool:
        return shape == self.shape and not self.run.closed and self._pid == os.getpid()

    def claim(self, reader: Any) -> object:
        self.user, self._reader = object(), weakref.ref(reader)
        return self.user

    def is_streaming(self) -> bool:
        """Whether somebody may still want the rest of a stream, which could be dear to find again."""
        reader = self._reader() if self._streams and self.user is not None else None
        return reader is not None and reader.progress.position.steps and not reader.progress.position.finished

    def close(self) -> None:
        self.user = None
        self._close()

    def begin(self, seed: int, items: Callable[[], Iterator[Any]], new_epoch: bool) -> None:
        self._feed.items = items
        self._passes += new_epoch
        epoch = max(self._passes - 1, 0)
        self.run.move_to(Cursor(seed, epoch, 0, {}), epoch)

    def receive(self, wait_s: float | None) -> Parcel | None:
        """None at the end of the epoch. Raises Overdue, and loses nothing by it."""
        while (row := self.run.next(wait_s)) is not None:
            if (parcel := unwrap(row)).number != PASSES_TURN:
                return parcel
        return None
