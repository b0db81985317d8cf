"""What `iter(loader)` gives. torch's base class keeps its checks, its warnings and its draws of seeds."""

from __future__ import annotations

import copy
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, _utils, dataloader, graph_settings

from mdpipe._ops.op import Op
from mdpipe._ops.replay import has_state
from mdpipe._plan.errors import Failure, Fatal, Overdue, PipelineError
from mdpipe._runtime.trainer.run import original_error
from mdpipe._seeding.draws import combine
from mdpipe._seeding.seeder import global_generators_kept
from mdpipe._seeding.tracking import GlobalTracker
from mdpipe.torch._errors import also_of_its_own_type
from mdpipe.torch._generators import Generators, States, as_text, restore_globals
from mdpipe.torch._pools import Pools, PoolsConfig
from mdpipe.torch._positions import EpochPosition, EpochSnapshot, SamplerPosition, StreamPositions, unpickled
from mdpipe.torch._reading import Bookmark, LoaderArgs, Replica, Stream
from mdpipe.torch._transport import LOST_STATE, BatchResult
from mdpipe.torch._workers import FetchOp, StreamOp

if TYPE_CHECKING:
    from mdpipe.torch._loader import DataLoader

_PINNED_AHEAD = 2


def batch_size_of(loader: DataLoader[Any]) -> Any:
    batched = loader.batch_sampler is not None
    return loader.batch_size or (getattr(loader._index_sampler, "batch_size", None) if batched else None)


def attempt(state_dict: Callable[[], Any]) -> Any:
    """A state that may never be saved, or else its error, which only matters if it is."""
    try:
        return state_dict()
    except Exception as error:
        return error


class EpochStart(NamedTuple):
    """What a loaded state says of the epoch to open."""

    seeds: dict[str, Any] | None = None  # given, the epoch draws no new ones
    position: dict[str, Any] | None = None
    streams: list[Any] | None = None  # between epochs: the own state of each copy of an iterable dataset


class Progress:
    """An epoch's position. The loader keeps it, since an iterator is dropped at a `break`.

    States are written from `snapshot` alone, which one assignment replaces as `next` returns. So a signal
    handler or another thread finds it whole at any moment, and needs no lock.
    """

    def __init__(
        self,
        position: EpochPosition,
        base_seed: int,
        shared_seed: int | None,
        passes: int,
    ) -> None:
        self.position = position
        self.base_seed = base_seed
        self.passes = passes  # earlier epochs of the same persistent workers
        seeds = {"base_seed": base_seed, "shared_seed": shared_seed, "passes": passes}
        self.snapshot = self.previous = EpochSnapshot(position.save(), False, seeds)

    def publish(self) -> None:
        snapshot = EpochSnapshot(self.position.save(), self.position.finished, self.snapshot.seeds)
        self.previous, self.snapshot = self.snapshot, snapshot


class _LoaderIterator(dataloader._BaseDataLoaderIter):
    progress: Progress

    def __init__(self, loader: DataLoader[Any], start: EpochStart) -> None:
        self._generators = Generators(loader)
        self._skipped = loader._skipped
        self._openings: list[States] = []
        if start.seeds is None:
            with self._generators.recording(self._openings):
                super().__init__(loader)
        else:
            own = self._generators.own_states()
            with global_generators_kept():
                super().__init__(loader)
            self._generators.restore(own)
            self._base_seed, self._shared_seed = start.seeds["base_seed"], start.seeds["shared_seed"]
        init = loader.worker_init_fn
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            init = partial(dataloader._sharding_worker_init_fn, init, self._world_size, self._rank)
        size = batch_size_of(loader)
        size = size if type(size) is int and size > 0 else 1
        self._args = LoaderArgs(
            self._dataset, self._collate_fn, self._auto_collation, size, self._drop_last, init
        )

    def _new_position(self, earlier: list[Any]) -> EpochPosition:
        if self._args.streams:
            return StreamPositions(earlier)
        return SamplerPosition(self._index_sampler, self._generators, self._auto_collation, self._skipped)

    def _loaded(self, saved: dict[str, Any]) -> EpochPosition:
        position = self._new_position([])
        position.load(saved)
        self._num_yielded = position.steps
        return position

    def _begin(self, position: EpochPosition, passes: int) -> None:
        self.progress = Progress(position, int(self._base_seed), self._shared_seed, passes)

    def __next__(self) -> Any:
        try:
            batch = super().__next__()
        except StopIteration:
            self.progress.position.finished = True
            self.progress.publish()
            raise
        self.progress.publish()
        return batch


class InProcess(_LoaderIterator):
    """`num_workers=0`: nothing is seeded or caught, just as in torch."""

    def __init__(self, loader: DataLoader[Any], start: EpochStart) -> None:
        super().__init__(loader, start)
        position = self._new_position([None]) if start.position is None else self._loaded(start.position)
        if isinstance(position, SamplerPosition) and start.position is None:
            position.openings = self._openings or [{}]
            position.attach(self._sampler_iter)
            if self._skipped:
                position.draw()
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        if isinstance(position, StreamPositions):
            replica = loader._replica = loader._replica or Replica(self._dataset)
            if start.position is not None:
                self._resume_stream(replica, position.bookmarks[0])
            else:
                replica.carry_over(start.streams[0] if start.streams else None)
                earlier = replica.state()
                self._stream = Stream(self._args, replica, Bookmark(), in_trainer=True)
                position.bookmarks[0] = Bookmark(earlier=earlier, draws=self._stream.draws())
        else:
            kind: Any = dataloader._DatasetKind
            self._fetcher = kind.create_fetcher(
                kind.Map, self._dataset, self._auto_collation, self._collate_fn, self._drop_last
            )
        self._dataset_has_state = isinstance(position, SamplerPosition) and has_state(self._dataset)
        self._begin(position, 0)

    def _resume_stream(self, replica: Replica, bookmark: Bookmark) -> None:
        tracker = GlobalTracker()
        try:
            self._stream = Stream(self._args, replica, bookmark, in_trainer=True)
            self._stream.replay(self._stream.next)
        except Fatal as error:
            raise Failure(type(self._dataset).__name__, str(error)).error() from None
        # Undo the replay's draws. A generator that stood where it did when the epoch began keeps them: the
        # caller has seeded it again, and expects it to go on as in the first run.
        first = {name: state for _, states in reversed(bookmark.draws) for name, state in states.items()}
        restore_globals(
            {name: old for name, old in as_text(tracker.moved()).items() if first.get(name, old) != old}
        )

    def _next_data(self) -> Any:
        position = self.progress.position
        batch = self._fetch(position) if isinstance(position, SamplerPosition) else self._read(position)
        return _pinned(batch) if self._pin_memory else batch

    def _fetch(self, position: SamplerPosition) -> Any:
        if self._dataset_has_state:
            state = attempt(lambda: copy.deepcopy(self._dataset.state_dict()))
            self.progress.snapshot = self.progress.snapshot._replace(dataset=(state,))
        number, indices = position.peek()
        try:
            batch = self._fetcher.fetch(indices)
        except Exception:  # the next call gives the next batch
            position.deliver(BatchResult(number))
            raise
        position.deliver(BatchResult(number))
        return batch

    def _read(self, position: StreamPositions) -> Any:
        stream, bookmark = self._stream, position.bookmarks[0]
        position.bookmarks[0] = bookmark._replace(batches=bookmark.batches + 1)  # an error counts too
        if (samples := stream.next()) is None:
            position.bookmarks[0] = bookmark
            raise StopIteration
        batch = self._collate_fn(samples if self._auto_collation else samples[0])
        position.bookmarks[0] = Bookmark(
            bookmark.batches + 1,
            attempt(stream.state),
            stream.ended,
            bookmark.earlier,
            stream.check(),
            stream.draws(),
        )
        return batch


def _pinned(batch: Any) -> Any:
    return _utils.pin_memory.pin_memory(batch)


def _set_up_pinning(device: int | None) -> None:
    torch.set_num_threads(1)  # for this thread: a parallel copy would take the cores from the workers
    if device is not None:
        torch.accelerator.set_device_index(device)


class Pooled(_LoaderIterator):
    def __init__(self, loader: DataLoader[Any], workers: int, start: EpochStart) -> None:
        super().__init__(loader, start)
        self._config = PoolsConfig.of(loader, workers, self._args.streams)
        self._ahead: deque[tuple[BatchResult, Future[Any]] | Exception | None] = deque()
        self._pinner: ThreadPoolExecutor | None = None
        self._kept: list[Pools] = loader._kept  # shared with the loader, for its next iterator
        self._pools = self._kept[0] if self._kept else None
        self._token: object = None  # while this is `Pools.user`, the pipeline runs this epoch
        passes = -1 if start.seeds is None else start.seeds["passes"]
        if start.position is not None:
            self._begin(self._loaded(start.position), passes)
        else:
            self._open(loader, passes + 1, start.streams or [None] * workers)
        self._launch(new_epoch=True, reship=True)

    def _open(self, loader: DataLoader[Any], passes: int, earlier: list[Any]) -> None:
        openings: list[States] = []
        shared_seed = self._shared_seed
        with self._generators.recording(openings):
            super()._reset(loader)
        if not passes:  # torch's new workers get the seed that was drawn first
            self._shared_seed = shared_seed
        if isinstance(position := self._new_position(earlier), SamplerPosition):
            position.openings = openings
            position.attach(self._sampler_iter)
            position.draw()  # now, as torch does: a shuffle draws its seed here
        self._begin(position, passes)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """Another epoch with the same workers."""
        position = self.progress.position
        bookmarks = position.bookmarks if isinstance(position, StreamPositions) else []
        if any(each.state for each in bookmarks) and position.steps == self._IterableDataset_len_called:
            next(self, None)  # a caller that counts batches has not read the end, with the last states
        self._generators = Generators(loader)
        self._open(loader, self.progress.passes + 1, [each.state or each.earlier for each in bookmarks])
        loader._progress = self.progress
        self._launch(new_epoch=True, reship=isinstance(self._dataset, IterDataPipe))

    def _shutdown_workers(self) -> None:
        """As on torch's iterator, whose subclasses and callers use it."""
        if self._pools is not None and self._pools.user in (self._token, None):
            self._pools.close()

    def _ops(self, seed: int) -> list[Op]:
        common, position = (self._args, self.progress.base_seed, os.getpid()), self.progress.position
        if isinstance(position, SamplerPosition):
            return [FetchOp(*common)]
        bookmarks, shared, kept = position.bookmarks, self._shared_seed, self._persistent_workers
        turn = position.turn if self._config.settings.ordered else 0
        first = self.progress.passes == 0
        return [
            StreamOp(*common, n, len(bookmarks), seed, first, unpickled(bookmark), n < turn, shared, kept)
            for n, bookmark in enumerate(bookmarks)
        ]

    def _launch(self, new_epoch: bool, reship: bool) -> Pools:
        """Start the workers from the position.

        A new epoch takes over the loader's pipeline, unless another iterator is part way through a stream on
        it. An iterator whose pipeline was taken over starts one of its own.
        """
        progress, pools = self.progress, self._pools
        seed = combine(progress.base_seed, progress.passes, self._rank)
        ours = pools is not None and pools.user is self._token
        busy = pools is not None and not ours and (not new_epoch or pools.is_streaming())
        self._token = None
        self._ahead.clear()
        if pools is None or busy or not pools.fits(self._config):
            self._pools = pools = Pools(self._config, self._args, self._ops(seed))
            if new_epoch or ours:
                self._kept[:] = [pools]
        elif reship:
            pools.run.reship(self._ops(seed))
        pools.begin(seed, progress.position.items, new_epoch)
        self._token = pools.claim(self)
        return pools

    def _receive(self, wait_s: float | None) -> BatchResult | None:
        pools = self._pools
        if pools is None or self._token is None or pools.user is not self._token:
            pools = self._launch(new_epoch=False, reship=True)
        try:
            while (result := pools.receive(wait_s)) is not None and result.number == LOST_STATE:
                pools = self._launch(new_epoch=False, reship=True)
            return result
        except Overdue:
            raise
        except BaseException as error:
            pools.user = self._token = None  # so that the next call starts again from the position
            if isinstance(error, PipelineError):
                raise also_of_its_own_type(error, error.__cause__) from error.__cause__
            raise

    def _next_data(self) -> Any:
        position = self.progress.position
        while not position.finished:
            try:
                result = self._next_pinned() if self._pin_memory else self._receive(self._timeout or None)
            except Overdue:
                raise PipelineError(f"DataLoader timed out after {self._timeout} seconds") from None
            if result is None:
                break
            position.deliver(result)
            if result.failure is not None:
                self.progress.publish()
                raise also_of_its_own_type(result.failure.error(), original_error(result.failure))
            if not result.empty:
                return result.batch
        raise StopIteration

    def _next_pinned(self) -> BatchResult | None:
        """Batches that are ready are pinned on a thread, while the trainer works on this one."""
        if self._pools is None or self._pools.user is not self._token:
            self._ahead.clear()
        if not self._ahead:
            self._pin(self._receive(self._timeout or None))
        while 0 < len(self._ahead) <= _PINNED_AHEAD and isinstance(self._ahead[-1], tuple):
            try:
                self._pin(self._receive(0))
            except Overdue:
                break
            except Exception as error:
                self._ahead.append(error)
        if not self._ahead:  # the workers were started again
            return self._next_pinned()
        first = self._ahead.popleft()
        if isinstance(first, Exception):
            raise first
        if first is None:
            return None
        result, pinning = first
        return result._replace(batch=pinning.result())

    def _pin(self, result: BatchResult | None) -> None:
        if self._pinner is None:
            device = torch.accelerator.current_device_index() if torch.accelerator.is_available() else None
            self._pinner = ThreadPoolExecutor(1, "mdpipe-pin", _set_up_pinning, (device,))
        self._ahead.append(
            result and (result._replace(batch=None), self._pinner.submit(_pinned, result.batch))
        )
