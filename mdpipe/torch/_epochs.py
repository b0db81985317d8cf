"""What `iter(loader)` gives. torch's base class keeps its checks, its warnings and its draws of seeds."""

from __future__ import annotations

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, _utils, dataloader, graph_settings

from mdpipe._backends.run import original_error
from mdpipe._ops.draws import combine
from mdpipe._ops.seeding import global_generators_kept
from mdpipe._plan.errors import Overdue, PipelineError
from mdpipe.torch._errors import also_of_its_own_type
from mdpipe.torch._generators import Generators
from mdpipe.torch._parcels import Parcel
from mdpipe.torch._pools import Pools, Shape
from mdpipe.torch._positions import Indices, Streams
from mdpipe.torch._reading import Recipe, Stream
from mdpipe.torch._workers import FetchOp, StreamOp

_PINNED_AHEAD = 2


@dataclass(eq=False)
class Progress:
    """All that a saved state needs. The loader keeps it, since an iterator is dropped at a `break`."""

    position: Indices | Streams
    base_seed: int
    shared_seed: int | None
    passes: int  # earlier epochs of the same persistent workers


class _Epochs(dataloader._BaseDataLoaderIter):
    progress: Progress

    def __init__(self, loader: Any, workers: int, saved: dict[str, Any] | None) -> None:
        """With a `saved` seed nothing is drawn, as nothing was in the run that it goes on from."""
        self._workers = workers
        self._generators = Generators(loader)
        self._openings: list[Any] = []
        if saved is None:
            with self._generators.recording(self._openings):
                super().__init__(loader)
        else:
            own = self._generators.own_states()
            with global_generators_kept():
                super().__init__(loader)
            self._generators.restore(own)
            self._base_seed, self._shared_seed = saved["base_seed"], saved["shared_seed"]
        init = loader.worker_init_fn
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            init = partial(dataloader._sharding_worker_init_fn, init, self._world_size, self._rank)
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        size = size if type(size) is int and size > 0 else 1
        self._recipe = Recipe(
            self._dataset, self._collate_fn, self._auto_collation, size, self._drop_last, init
        )

    def _new_position(self, passes: int) -> Indices | Streams:
        position: Indices | Streams = (
            Streams(max(self._workers, 1))
            if self._recipe.streams
            else Indices(self._index_sampler, self._auto_collation, self._generators)
        )
        self.progress = Progress(position, int(self._base_seed), self._shared_seed, passes)
        return position

    def _resume(self, saved: dict[str, Any]) -> None:
        position = self._new_position(saved["passes"])
        position.load(saved["position"])
        self._num_yielded = position.steps


class InProcess(_Epochs):
    """`num_workers=0`: nothing is seeded or caught, just as in torch."""

    def __init__(self, loader: Any, saved: dict[str, Any] | None) -> None:
        super().__init__(loader, 0, saved)
        if saved is not None and saved["position"] is not None:
            self._resume(saved)
        elif isinstance(position := self._new_position(0), Indices):
            position.openings = self._openings or [{}]
            position.attach(self._sampler_iter)
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        if isinstance(position := self.progress.position, Streams):
            (mark,) = position.bookmarks()
            position.here = stream = Stream(self._recipe, mark.state)
            stream.ended = mark.ended
            stream.skip(0 if mark.state or mark.ended else mark.batches)
        else:
            kind: Any = dataloader._DatasetKind
            self._fetcher = kind.create_fetcher(
                kind.Map, self._dataset, self._auto_collation, self._collate_fn, self._drop_last
            )

    def _next_data(self) -> Any:
        position = self.progress.position
        try:
            batch = (
                self._fetcher.fetch(position.take()[1])
                if isinstance(position, Indices)
                else self._read(position)
            )
        except StopIteration:
            position.finished = True
            raise
        return _pinned(batch) if self._pin_memory else batch

    def _read(self, position: Streams) -> Any:
        assert position.here is not None
        position.deliver(Parcel(0))
        if (samples := position.here.next()) is None:
            raise StopIteration
        return self._collate_fn(samples if self._auto_collation else samples[0])


def _pinned(batch: Any) -> Any:
    return _utils.pin_memory.pin_memory(batch)


class Pooled(_Epochs):
    def __init__(self, loader: Any, workers: int, saved: dict[str, Any] | None) -> None:
        super().__init__(loader, workers, saved)
        self._shape = Shape.of(loader, workers, self._recipe.streams)
        self._ahead: deque[tuple[Parcel, Future[Any]] | Exception | None] = deque()
        self._pinner: ThreadPoolExecutor | None = None
        self._kept: list[Pools] = loader._kept  # shared with the loader, for its next iterator
        self._pools = self._kept[0] if self._kept else None
        self._token: object = None
        if saved is not None and saved["position"] is not None:
            self._resume(saved)
        else:
            self._open(loader, 0 if saved is None else saved["passes"] + 1)
        self._launch(new_epoch=True, reship=True)

    def _open(self, loader: Any, passes: int) -> None:
        openings: list[Any] = []
        shared_seed = self._shared_seed
        with self._generators.recording(openings):
            super()._reset(loader)
        if not passes:  # torch's new workers get the seed that was drawn first
            self._shared_seed = shared_seed
        if isinstance(position := self._new_position(passes), Indices):
            position.openings = openings
            position.attach(self._sampler_iter)
            position.draw()  # now, as torch does: a shuffle draws its seed here

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Another epoch with the same workers."""
        self._open(loader, self.progress.passes + 1)
        self._launch(new_epoch=True, reship=isinstance(self._dataset, IterDataPipe))

    def _ops(self, seed: int) -> list[Any]:
        common, position = (self._recipe, self.progress.base_seed, os.getpid()), self.progress.position
        if isinstance(position, Indices):
            return [FetchOp(*common)]
        marks, shared = position.bookmarks(), self._shared_seed
        turn = position.turn if self._shape.settings.ordered else 0
        first = self.progress.passes == 0
        return [
            StreamOp(*common, n, len(marks), seed, first, mark, n < turn, shared)
            for n, mark in enumerate(marks)
        ]

    def _launch(self, new_epoch: bool, reship: bool) -> Pools:
        """Start from the position. A new epoch takes the loader's pipeline, unless a stream is part read."""
        progress, pools = self.progress, self._pools
        seed = combine(progress.base_seed, progress.passes, self._rank)
        ours = pools is not None and pools.user is self._token
        busy = pools is not None and not ours and (not new_epoch or pools.is_streaming())
        self._token = None
        self._ahead.clear()
        if pools is None or busy or not pools.fits(self._shape):
            self._pools = pools = Pools(self._shape, self._recipe, self._ops(seed))
            if new_epoch or ours:
                self._kept[:] = [pools]
        elif reship:
            pools.reship(self._ops(seed))
        pools.begin(seed, progress.position.items, new_epoch)
        self._token = pools.claim(self)
        return pools

    def _receive(self, wait_s: float | None) -> Parcel | None:
        pools = self._pools
        if pools is None or self._token is None or pools.user is not self._token:
            pools = self._launch(new_epoch=False, reship=True)
        try:
            return pools.receive(wait_s)
        except Overdue:
            raise
        except BaseException as error:
            pools.user = self._token = None  # so that the next call starts again from the position
            if isinstance(error, PipelineError):
                raise also_of_its_own_type(error, error.__cause__) from error.__cause__
            raise

    def _next_data(self) -> Any:
        position = self.progress.position
        if position.finished:
            raise StopIteration
        try:
            parcel = self._next_pinned() if self._pin_memory else self._receive(self._timeout or None)
        except Overdue:
            raise PipelineError(f"DataLoader timed out after {self._timeout} seconds") from None
        if parcel is None:
            position.finished = True
            raise StopIteration
        position.deliver(parcel)
        if parcel.failure is not None:
            raise also_of_its_own_type(parcel.failure.error(), original_error(parcel.failure))
        return parcel.batch

    def _next_pinned(self) -> Parcel | None:
        """Batches that are ready are pinned on a thread, while the trainer works on this one."""
        if self._pools is None or self._pools.user is not self._token:
            self._ahead.clear()
        if not self._ahead:
            self._pin(self._receive(self._timeout or None))
        while len(self._ahead) <= _PINNED_AHEAD and isinstance(self._ahead[-1], tuple):
            try:
                self._pin(self._receive(0))
            except Overdue:
                break
            except Exception as error:
                self._ahead.append(error)
        first = self._ahead.popleft()
        if isinstance(first, Exception):
            raise first
        return first and first[0]._replace(batch=first[1].result())

    def _pin(self, parcel: Parcel | None) -> None:
        if self._pinner is None:
            on_device = torch.accelerator.is_available()
            setup = (
                partial(torch.accelerator.set_device_index, torch.accelerator.current_device_index())
                if on_device
                else None
            )
            self._pinner = ThreadPoolExecutor(1, "mdpipe-pin", setup)
        self._ahead.append(
            parcel and (parcel._replace(batch=None), self._pinner.submit(_pinned, parcel.batch))
        )
