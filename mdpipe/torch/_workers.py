"""The ops of a DataLoader. A unit of work is one batch."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterDataPipe, TensorDataset, graph_settings
from torch.utils.data._utils import collate
from torch.utils.data._utils import worker as torch_worker

from mdpipe._calls.coroutines import call_now
from mdpipe._ops.context import TaskContext
from mdpipe._ops.keys import INDEX
from mdpipe._ops.op import Op
from mdpipe._ops.replay import has_state
from mdpipe._plan.errors import Fatal, Poisoned
from mdpipe._plan.traits import Traits
from mdpipe._schedule.sampled import Sampled, SampledIndices
from mdpipe._schedule.splits import ReaderState, SplitRange, Splits
from mdpipe._schedule.task import MORE
from mdpipe._seeding.draws import combine, nth_key
from mdpipe._seeding.reach import reachable
from mdpipe._seeding.seeder import Seeder
from mdpipe._shm import objects
from mdpipe.torch._reading import Bookmark, LoaderArgs, Replica, Stream
from mdpipe.torch._stacking import Stacker, stack_privately
from mdpipe.torch._transport import LOST_STATE, PASSES_TURN, BatchResult, Outbox


def _seed_globals(base_seed: int, worker: int) -> None:
    """As torch does when a worker starts."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    np.random.seed(torch_worker._generate_state(base_seed, worker))


@dataclass(eq=False)
class _LoaderOp(Op):
    args: LoaderArgs
    base_seed: int
    trainer_pid: int
    tolerates_connections = True  # as torch does: many clients reconnect after a fork

    def user_code(self) -> list[Any]:
        return self.args.user_code()

    def start(self, worker: int, pool_size: int) -> None:
        if os.getpid() == self.trainer_pid:  # debug mode, which has no worker to set up
            return
        _seed_globals(self.base_seed, worker)
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=worker, num_workers=pool_size, seed=self.base_seed + worker, dataset=self.args.dataset
        )
        if collate.default_collate_fn_map.get(torch.Tensor) is collate.collate_tensor_fn:
            collate.default_collate_fn_map[torch.Tensor] = stack_privately
        if self.args.worker_init_fn is not None:
            call_now(self.args.worker_init_fn, worker)

    def _collate(self, samples: Any, stacker: Stacker) -> Any:
        return stacker.collate(samples) if stacker.default else self.args.collate_fn(samples)


def _row_number(index: Any) -> int | None:
    return int(index) if isinstance(index, int | np.integer) and 0 <= index < 2**63 else None


@dataclass(eq=False)
class FetchOp(_LoaderOp):
    """A map-style dataset. The trainer supplies each batch's number and indices.

    A batch that fails travels as its error, since torch's loaders go on after one.
    """

    ask_for: int = 0  # batches of indices at a time; `Pools` sets it

    def traits(self) -> Traits:
        return Sampled(ask_for=self.ask_for)

    @cached_property
    def _seeder(self) -> Seeder | None:
        args = self.args
        if args.stacks and type(args.dataset) in (TensorDataset, torch.Tensor, np.ndarray, list, range):
            return None
        return Seeder([args.dataset, args.collate_fn])

    def run(self, task: TaskContext) -> None:
        outbox = Outbox(task)
        batches = [
            (number, objects.load(indices) if type(indices) is bytes else indices)
            for number, indices in task.detail(SampledIndices).items
        ]
        calls = (call for batch in batches for call in self._calls(task, *batch))
        task.run_ahead(self._getter, calls, self._seeder)
        try:
            for number, indices in batches:
                self._fetch(task, outbox, number, indices)
                if task.is_full():
                    break
        finally:
            outbox.flush()

    @cached_property
    def _getter(self) -> Any:
        dataset = self.args.dataset
        return dataset.__getitems__ if self.args.batched and not self.args.singly else dataset.__getitem__

    def _calls(self, task: TaskContext, number: int, indices: Any) -> Iterator[tuple[tuple[Any], int, int]]:
        """The calls that make one batch: the argument, the key and the row of each."""
        base = combine(task.spec.seed, number)
        if self.args.singly:
            for place, index in enumerate(indices, 1):
                yield (index,), nth_key(base, place), _row_number(index) or 0
        else:
            first = indices[0] if self.args.batched and len(indices) else indices
            yield (indices,), base, _row_number(first) or 0

    def _fetch(self, task: TaskContext, outbox: Outbox, number: int, indices: Any) -> None:
        args, seeder, row = self.args, self._seeder, None
        key = (combine(task.spec.seed, number), task.node.stage, number, number)
        stacker = Stacker(task.allocate, len(indices) if args.batched else 1, args.stacks)
        try:
            samples: Any = []
            for values, call_key, index in self._calls(task, number, indices):
                row = _row_number(values[0])
                # A batch is always made whole, so seeding it once gives the same draws in any worker.
                task.enter(call_key, index, None if samples else seeder)
                sample = task.call(self._getter, values, seeder)
                if self.args.singly:
                    samples.append(stacker.keep(sample))
                else:
                    samples = sample
            row = None if args.batched else row
            outbox.add(key, BatchResult(number, self._collate(samples, stacker)), stacker)
        except Exception as error:
            if isinstance(error, (Fatal, *task.host.passes)):
                raise
            failure = task.describe(error, None if row is None else (*key[:INDEX], row))
            if row is None:
                failure = replace(failure, cause=f"{failure.cause} (in the batch of {indices!r:.300})")
            outbox.add(key, BatchResult(number, failure=failure), stacker)


class _KeptStream(NamedTuple):
    """A stream that the worker keeps open between tasks."""

    seed: int
    rows: int  # given so far
    stream: Stream


@dataclass(eq=False)
class StreamOp(_LoaderOp):
    """One worker's copy of an iterable dataset, which has a pool of one to itself.

    It is seeded once a pass, as in torch: copies often share out the data by drawing alike.
    """

    worker: int
    workers: int
    first_seed: int  # the seed of the pass that it was shipped for; only that pass goes on from the bookmark
    seeded: bool  # that pass is its workers' first, so `start` has already seeded it
    bookmark: Bookmark
    skips_turn: bool  # that pass resumes in the middle of a round, in which this copy has given its batch
    shared_seed: int | None
    persistent: bool
    _open: _KeptStream | None = field(default=None, init=False)
    _replica: Replica | None = field(default=None, init=False)  # None until this worker's first pass

    def traits(self) -> Traits:
        return Splits(1, sequential=True)

    def start(self, worker: int, pool_size: int) -> None:
        if isinstance(self.args.dataset, IterDataPipe) and self.shared_seed is not None:
            graph_settings.apply_random_seed(
                self.args.dataset, torch.Generator().manual_seed(self.shared_seed)
            )
        super().start(self.worker, self.workers)

    def _begin(self, task: TaskContext, skip: int, digest: int | None) -> Stream:
        """Open the pass, and go to the bookmark and `skip` batches past it."""
        first = task.spec.seed == self.first_seed
        if not (first and self.seeded):
            _seed_globals(task.spec.seed >> 2, self.worker)
        # Albumentations holds generators of its own, which forked workers would share.
        held = [v for v in reachable(self.user_code()) if type(v).__module__.startswith("albumentations")]
        Seeder(held).seed_held(combine(task.spec.seed, self.worker))
        self._replica = self._replica or Replica(self.args.dataset)
        stream = Stream(self.args, self._replica, self.bookmark if first else Bookmark())

        def read() -> Any:
            samples = stream.next(lambda sample: self._show_progress(task, stream, sample))
            if samples is not None and not self.args.stacks:  # it may draw, and so change later samples
                self.args.collate_fn(samples if self.args.batched else samples[0])
            return samples

        stream.replay(read)
        stream.skip(skip, digest, read)
        return stream

    def _show_progress(self, task: TaskContext, stream: Stream, sample: Any) -> Any:
        """Shows the watchdog which sample is being made."""
        made = stream.samples + 1
        task.enter(nth_key(task.spec.seed, made), made, None)
        return sample

    def run(self, task: TaskContext) -> None:
        at, _, reached = task.detail(SplitRange)
        outbox, first = Outbox(task), task.spec.seed == self.first_seed
        skips_turn = self.skips_turn and first
        opened, self._open = self._open, None
        try:
            if not first and self._replica is None and has_state(self.args.dataset):
                self._send(task, outbox, BatchResult(LOST_STATE))
                return
            if opened is not None and (opened.seed, opened.rows) == (task.spec.seed, at):
                stream = opened.stream
            else:
                stream = self._begin(
                    task, max(at - skips_turn, 0), reached.digest if reached and reached.rows == at else None
                )
            if skips_turn and not at:
                self._send(task, outbox, BatchResult(PASSES_TURN))
            while self._next(task, outbox, stream):
                if task.units >= task.spec.max_rows or task.is_full():
                    at += task.units
                    task.needs, task.progress = MORE, ReaderState(at, stream.digest)
                    self._open = _KeptStream(task.spec.seed, at, stream)
                    return
            if self.persistent and (state := stream.state()):  # its next epoch goes on from there
                self._send(
                    task, outbox, BatchResult(self.worker, state=objects.dump(state), last=True, empty=True)
                )
        finally:
            outbox.flush()

    def _send(self, task: TaskContext, outbox: Outbox, result: BatchResult) -> None:
        outbox.add((0, task.node.stage, 0, 0), result, Stacker(task.allocate, 1, False))

    def _next(self, task: TaskContext, outbox: Outbox, stream: Stream) -> bool:
        """Send a batch or its error. False at the end."""
        stacker = Stacker(task.allocate, self.args.batch_size, self.args.stacks)
        key = (0, task.node.stage, stream.samples, stream.samples)
        try:
            samples = stream.next(lambda sample: self._show_progress(task, stream, stacker.keep(sample)))
            if samples is None:
                return False
            batch = self._collate(samples if self.args.batched else samples[0], stacker)
            state = objects.dump(own) if (own := stream.state()) else None
            outbox.add(
                key,
                BatchResult(self.worker, batch, state=state, last=stream.ended, digest=stream.check()),
                stacker,
            )
        except (Fatal, Poisoned):
            raise
        except Exception as error:
            failure = task.describe(error, (*key[:INDEX], stream.samples))
            outbox.add(key, BatchResult(self.worker, failure=failure, digest=stream.check()), stacker)
        return True
