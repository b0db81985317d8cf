"""The ops of a DataLoader. A unit of work is one batch."""

from __future__ import annotations

import os
import random
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, TensorDataset, graph_settings
from torch.utils.data._utils import collate
from torch.utils.data._utils import worker as torch_worker

from mdpipe._ops.draws import combine
from mdpipe._ops.job import Fatal, Job, Poisoned
from mdpipe._ops.op import Op
from mdpipe._ops.seeding import Seeder, reachable
from mdpipe._plan.work import MORE
from mdpipe._transport import objects
from mdpipe.torch._parcels import LOST_STATE, PASSES_TURN, Outbox, Parcel
from mdpipe.torch._reading import Bookmark, Recipe, Replica, Stream, has_state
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
    persistent: bool
    _open: tuple[Any, Stream] | None = field(default=None, init=False)
    _replica: Replica | None = field(default=None, init=False)  # None until this worker's first pass

    def start(self, worker: int, pool_size: int) -> None:
        if isinstance(self.recipe.dataset, IterDataPipe) and self.shared_seed is not None:
            graph_settings.apply_random_seed(
                self.recipe.dataset, torch.Generator().manual_seed(self.shared_seed)
            )
        super().start(self.worker, self.workers)

    def _begin(self, job: Job, skip: int, digest: int | None) -> Stream:
        """Open the pass, and go to the bookmark and `skip` batches past it."""
        first = job.work.seed == self.first_seed
        if not (first and self.seeded):
            _seed_globals(job.work.seed >> 2, self.worker)
        # Albumentations holds generators of its own, which forked workers would share.
        held = [v for v in reachable(self.user_code()) if type(v).__module__.startswith("albumentations")]
        Seeder(held).seed_held(combine(job.work.seed, self.worker))
        self._replica = self._replica or Replica(self.recipe.dataset)
        stream = Stream(self.recipe, self._replica, self.bookmark if first else Bookmark())

        def read() -> Any:
            samples = stream.next(lambda sample: self._seen(job, stream, sample))
            if samples is not None and not self.recipe.stacks:  # it may draw, and so change later samples
                self.recipe.collate_fn(samples if self.recipe.batched else samples[0])
            return samples

        stream.replay(read)
        stream.skip(skip, digest, read)
        return stream

    def _seen(self, job: Job, stream: Stream, sample: Any) -> Any:
        """Shows the watchdog which sample is being made."""
        made = stream.samples + 1
        job.enter((job.work.seed + made * _STEP) & _MASK, made, None)
        return sample

    def run(self, job: Job) -> None:
        at, _, memo = job.work.detail
        outbox, first = Outbox(job), job.work.seed == self.first_seed
        blanks = self.waits and first
        opened, self._open = self._open, None
        try:
            if not first and self._replica is None and has_state(self.recipe.dataset):
                self._send(job, outbox, Parcel(LOST_STATE))
                return
            if opened is not None and opened[0] == (job.work.seed, at):
                stream = opened[1]
            else:
                stream = self._begin(job, max(at - blanks, 0), memo[1] if memo and memo[0] == at else None)
            if blanks and not at:
                self._send(job, outbox, Parcel(PASSES_TURN))
            while self._next(job, outbox, stream):
                if job.units >= job.work.max_rows or job.is_full():
                    at += job.units
                    job.needs, job.note = MORE, [at, stream.digest]
                    self._open = (job.work.seed, at), stream
                    return
            if self.persistent and (state := stream.state()):  # its next epoch goes on from there
                self._send(job, outbox, Parcel(self.worker, state=objects.dump(state), last=True, empty=True))
        finally:
            outbox.flush()

    def _send(self, job: Job, outbox: Outbox, parcel: Parcel) -> None:
        outbox.add((0, job.node.stage, 0, 0), parcel, Stacker(job.allocate, 1, False))

    def _next(self, job: Job, outbox: Outbox, stream: Stream) -> bool:
        """Send a batch or its error. False at the end."""
        stacker = Stacker(job.allocate, self.recipe.batch_size, self.recipe.stacks)
        key = (0, job.node.stage, stream.samples, stream.samples)
        try:
            samples = stream.next(lambda sample: self._seen(job, stream, stacker.keep(sample)))
            if samples is None:
                return False
            batch = self._collate(samples if self.recipe.batched else samples[0], stacker)
            state = objects.dump(own) if (own := stream.state()) else None
            outbox.add(key, Parcel(self.worker, batch, None, state, stream.ended, stream.check()), stacker)
        except (Fatal, Poisoned):
            raise
        except Exception as error:
            failure = job.describe(error, (*key[:3], stream.samples))
            outbox.add(key, Parcel(self.worker, failure=failure, digest=stream.check()), stacker)
        return True
