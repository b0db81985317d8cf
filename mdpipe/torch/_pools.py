"""A DataLoader's pipeline: what its arguments call for, and keeping it from one epoch to the next."""

from __future__ import annotations

import multiprocessing
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch.utils import data

from mdpipe import config
from mdpipe._ops.counting import InterleaveOp
from mdpipe._ops.op import Op
from mdpipe._plan.plan import Calls, PoolSize
from mdpipe._plan.settings import MAX_DEPTH, Settings
from mdpipe._runtime.trainer.inherited import share_classes
from mdpipe._schedule.resume import Cursor
from mdpipe._schedule.task import PassId
from mdpipe.dataset import _launch
from mdpipe.dataset._graph import Node
from mdpipe.torch._counts import Auto
from mdpipe.torch._generators import samplers_of
from mdpipe.torch._reading import LoaderArgs
from mdpipe.torch._transport import PASSES_TURN, BatchResult, unwrap
from mdpipe.torch._workers import FetchOp

if TYPE_CHECKING:
    from mdpipe.torch._loader import DataLoader

_ASKED_INDICES = 1024  # of the sampler, at a time
_ASKED_INDICES_WITH_CONCURRENCY = 16384
_MIN_ASKED_BATCHES, _MAX_ASKED_BATCHES = 16, 256
_SETTLED_SAMPLERS = (  # their order is settled when they are opened, so reading far ahead changes nothing
    data.BatchSampler, data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler,
    data.WeightedRandomSampler, data.DistributedSampler, range, tuple,
)  # fmt: skip


@dataclass(frozen=True)
class PoolsConfig:
    """What a pipeline is started with. When this changes, so must the pipeline."""

    settings: Settings
    workers: int
    depth: int
    lead: int | None  # the most batches that the sampler is read ahead; None: no limit of its own
    calls: Calls

    @classmethod
    def of(cls, loader: DataLoader[Any], workers: int, streams: bool) -> PoolsConfig:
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


class _EpochIndices:
    """The `IndexSource` of a pipeline that outlives its epochs. Each epoch puts its own `items` here."""

    items: Callable[[], Iterator[Any]]

    def __init__(self, lead: int | None) -> None:
        self.lead = lead

    def __call__(self, pass_id: PassId) -> Iterator[Any]:
        return self.items()


class Pools:
    def __init__(self, wanted: PoolsConfig, args: LoaderArgs, ops: Sequence[Op]) -> None:
        self._config = wanted
        self.user: object = None  # a token for the epoch that is running on it, from `claim`
        self._reader: Callable[[], Any] = lambda: None
        self._streams = args.streams
        self._indices = _EpochIndices(wanted.lead)
        self._epochs_begun = 0
        self._pid = os.getpid()
        share_classes(ops)
        # The next epoch's sampler, seed and dataset are not known yet, so there is no lookahead.
        self.run = _launch.start(self._graph(args, ops), wanted.settings, None, lookahead=False)
        self._close = weakref.finalize(self, self.run.close)

    def _graph(self, args: LoaderArgs, ops: Sequence[Op]) -> Node:
        params = {"dataset": type(args.dataset).__name__, "batch_size": args.batch_size}
        if args.streams:
            copies = (
                Node("DataLoaderOp", op, params=params, pool=PoolSize(depth=self._config.depth)) for op in ops
            )
            return Node("InterleaveOp", InterleaveOp(), tuple(copies))
        (op,) = ops
        assert isinstance(op, FetchOp)
        ask_for = min(max(_ASKED_INDICES // args.batch_size, _MIN_ASKED_BATCHES), _MAX_ASKED_BATCHES)
        calls = self._config.calls
        if calls.concurrency is not None:  # a task must hold several rounds of rows
            ask_for = _ASKED_INDICES_WITH_CONCURRENCY // args.batch_size + 1
            calls = calls._replace(per_unit=args.batch_size if args.singly else 1)
        if (lead := self._config.lead) is not None:
            ask_for = min(ask_for, -(-lead // 2))
        return Node(
            "DataLoaderOp",
            replace(op, ask_for=ask_for),
            params=params,
            pool=PoolSize(self._config.workers, self._config.depth),
            sampler=self._indices,
            calls=calls,
        )

    def fits(self, wanted: PoolsConfig) -> bool:
        return wanted == self._config and not self.run.closed and self._pid == os.getpid()

    def claim(self, reader: Any) -> object:
        self.user, self._reader = object(), weakref.ref(reader)
        return self.user

    def is_streaming(self) -> bool:
        """Whether a live iterator is part way through a stream, whose place could be slow to find again."""
        reader = self._reader() if self._streams and self.user is not None else None
        return reader is not None and reader.progress.position.steps and not reader.progress.position.finished

    def close(self) -> None:
        self.user = None
        self._close()

    def begin(self, seed: int, items: Callable[[], Iterator[Any]], new_epoch: bool) -> None:
        self._indices.items = items
        self._epochs_begun += new_epoch
        epoch = max(self._epochs_begun - 1, 0)
        self.run.move_to(Cursor(seed, epoch, 0, {}), epoch)

    def receive(self, wait_s: float | None) -> BatchResult | None:
        """None at the end of the epoch. Raises Overdue, and loses nothing by it."""
        while (row := self.run.next(wait_s)) is not None:
            if (result := unwrap(row)).number != PASSES_TURN:
                return result
        return None
