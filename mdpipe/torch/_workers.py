"""The ops of a DataLoader. A unit of work is one batch."""

from __future__ import annotations

import os
import pickle
import random
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree
from torch.utils.data import IterDataPipe, TensorDataset, graph_settings
from torch.utils.data._utils import collate
from torch.utils.data._utils import worker as torch_worker

from mdpipe._ops.draws import combine
from mdpipe._ops.job import Fatal, Job, Poisoned
from mdpipe._ops.op import Op
from mdpipe._ops.seeding import Seeder, reachable
from mdpipe._plan.work import MORE
from mdpipe._transport import objects
from mdpipe.torch._parcels import Outbox, Parcel
from mdpipe.torch._reading import Bookmark, Recipe, Stream
from mdpipe.torch._stacking import Stacker, stack_privately

_STEP, _MASK = 0x9E3779B97F4A7C15, 2**64 - 1


def _seed_globals(base_seed: int, worker: int) -> None:
    """As torch does when a worker starts."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    np.random.seed(torch_worker._generate_state(base_seed, worker))


@dataclass(eq=False)
class _LoaderOp(Op):
    recipe: Recipe
    base_seed: int
    trainer_pid: int
    tolerates_connections = True  # as torch does: many clients reconnect after a fork

    def user_code(self) -> list[Any]:
        return self.recipe.user_code()

    def start(self, worker: int, pool_size: int) -> None:
        if os.getpid() == self.trainer_pid:  # debug mode, which has no worker to set up
            return
        _seed_globals(self.base_seed, worker)
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=worker, num_workers=pool_size, seed=self.base_seed + worker, dataset=self.recipe.dataset
        )
        if collate.default_collate_fn_map.get(torch.Tensor) is collate.collate_tensor_fn:
            collate.default_collate_fn_map[torch.Tensor] = stack_privately
        if self.recipe.worker_init_fn is not None:
            self.recipe.worker_init_fn(worker)

    def _collate(self, samples: Any, stacker: Stacker) -> Any:
        return stacker.collate(samples) if stacker.default else self.recipe.collate_fn(samples)


def _row_number(index: Any) -> int | None:
    return int(index) if isinstance(index, int | np.integer) and 0 <= index < 2**63 else None


@dataclass(eq=False)
class FetchOp(_LoaderOp):
    """A map-style dataset. The trainer supplies each batch's number and indices.

    A batch that fails travels as its error, since torch's loaders go on after one.
    """

    @cached_property
    def _seeder(self) -> Seeder | None:
        recipe = self.recipe
        if recipe.stacks and type(recipe.dataset) in (TensorDataset, torch.Tensor, np.ndarray, list, range):
            return None
        return Seeder([recipe.dataset, recipe.collate_fn])

    def run(self, job: Job) -> None:
        outbox = Outbox(job)
        try:
            for number, indices in job.work.detail:
                self._fetch(job, outbox, number, objects.load(indices) if type(indices) is bytes else indices)
                if job.is_full():
                    break
        finally:
            outbox.flush()

    def _fetch(self, job: Job, outbox: Outbox, number: int, indices: Any) -> None:
        recipe, dataset, seeder = self.recipe, self.recipe.dataset, self._seeder
        base, row = combine(job.work.seed, number), None
        key = (base, job.node.stage, number, number)
        singly = recipe.batched and not getattr(dataset, "__getitems__", None)
        stacker = Stacker(job.allocate, len(indices) if recipe.batched else 1, recipe.stacks)
        try:
            if singly:
                samples = []
                for place, index in enumerate(indices, 1):
                    row = _row_number(index)
                    # A batch is always made whole, so seeding it once gives the same draws in any worker.
                    job.enter((base + place * _STEP) & _MASK, row or 0, seeder if place == 1 else None)
                    samples.append(stacker.keep(dataset[index]))
                row = None
            else:
                row = None if recipe.batched else _row_number(indices)
                job.enter(
                    base, (_row_number(indices[0]) if recipe.batched and len(indices) else row) or 0, seeder
                )
                samples = dataset.__getitems__(indices) if recipe.batched else dataset[indices]
            outbox.add(key, Parcel(number, self._collate(samples, stacker)), stacker)
        except Exception as error:
            if isinstance(error, (Fatal, *job.host.passes)):
                raise
            failure = job.describe(error, None if row is None else (*key[:3], row))
            if row is None:
                failure = replace(failure, cause=f"{failure.cause} (in the batch of {indices!r:.300})")
            outbox.add(key, Parcel(number, failure=failure), stacker)


def _digest(samples: list[Any]) -> int:
    """Enough of a batch's last sample to notice a dataset that does not repeat itself."""
    digest = 0
    for leaf in islice(_pytree.tree_iter(samples[-1]), 8):
        array = leaf if type(leaf) is np.ndarray else objects.numpy_of(leaf)
        if isinstance(leaf, str | bytes | int | float):
            digest = zlib.crc32(pickle.dumps(leaf)[:4096], digest)
        elif array is not None and array.dtype.kind in "biufc":
            digest = zlib.crc32(array.flat[:1024].tobytes(), digest)
    return digest


@dataclass(eq=False)
class StreamOp(_LoaderOp):
    """One worker's copy of an iterable dataset, which has a pool of one to itself.

    It is seeded once a pass, as in torch: copies often share out the data by drawing alike.
    """

    worker: int
    workers: int
    first_seed: int  # of the pass that it was shipped for, which goes on from the bookmark
    seeded: bool  # that pass is the first of its workers, and `start` has seeded it
    bookmark: Bookmark
    waits: bool  # in that pass, it has had its turn in the round
    shared_seed: int | None
    _open: tuple[Any, Stream] | None = field(default=None, init=False)
    _last: int | None = field(default=None, init=False)  # the digest of the last batch

    def start(self, worker: int, pool_size: int) -> None:
        if isinstance(self.recipe.dataset, IterDataPipe) and self.shared_seed is not None:
            graph_settings.apply_random_seed(
                self.recipe.dataset, torch.Generator().manual_seed(self.shared_seed)
            )
        super().start(self.worker, self.workers)

    def _begin(self, job: Job, skip: int, memo: Any) -> Stream:
        first = job.work.seed == self.first_seed
        if not (first and self.seeded):
            _seed_globals(job.work.seed >> 2, self.worker)
        # Albumentations holds generators of its own, which forked workers would share.
        held = [v for v in reachable(self.user_code()) if type(v).__module__.startswith("albumentations")]
        Seeder(held).seed_held(combine(job.work.seed, self.worker))
        mark = self.bookmark if first else Bookmark()
        stream = Stream(self.recipe, mark.state)
        stream.ended = mark.ended
        passed = 0 if mark.state or mark.ended else mark.batches
        last = stream.skip(passed + skip, lambda sample: self._seen(job, stream, sample))
        if (
            last
            and skip
            and memo
            and memo[0] == job.work.detail.skip
            and memo[1] not in (None, _digest(last))
        ):
            raise Fatal("it gave other rows when it was run again, so its place cannot be found")
        return stream

    def _seen(self, job: Job, stream: Stream, sample: Any) -> Any:
        """Shows the watchdog which sample is being made."""
        made = stream.samples + 1
        job.enter((job.work.seed + made * _STEP) & _MASK, made, None)
        return sample

    def run(self, job: Job) -> None:
        at, _, memo = job.work.detail
        outbox, stage = Outbox(job), job.node.stage
        blanks = self.waits and job.work.seed == self.first_seed
        opened, self._open = self._open, None
        going_on = opened is not None and opened[0] == (job.work.seed, at)
        stream = opened[1] if opened and going_on else self._begin(job, max(at - blanks, 0), memo)
        try:
            if blanks and not at:
                outbox.add((0, stage, 0, 0), Parcel(-1), Stacker(job.allocate, 1, False))
            while self._next(job, outbox, stream):
                if job.units >= job.work.max_rows or job.is_full():
                    at += job.units
                    job.needs, job.note = MORE, [at, self._last]
                    self._open = (job.work.seed, at), stream
                    break
        finally:
            outbox.flush()

    def _next(self, job: Job, outbox: Outbox, stream: Stream) -> bool:
        """Send a batch or its error. False at the end."""
        self._last = None
        stacker = Stacker(job.allocate, self.recipe.batch_size, self.recipe.stacks)
        key = (0, job.node.stage, stream.samples, stream.samples)
        try:
            samples = stream.next(lambda sample: self._seen(job, stream, stacker.keep(sample)))
            if samples is None:
                return False
            self._last = _digest(samples)  # now, since a collate_fn may change them
            batch = self._collate(samples if self.recipe.batched else samples[0], stacker)
            state = stream.state()
            outbox.add(
                key,
                Parcel(self.worker, batch, None, objects.dump(state) if state else None, stream.ended),
                stacker,
            )
        except (Fatal, Poisoned):
            raise
        except Exception as error:
            failure = job.describe(error, (*key[:3], stream.samples))
            outbox.add(key, Parcel(self.worker, failure=failure), stacker)
        return True
