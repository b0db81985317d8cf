"""The trainer's side of `bench.py tuner`. Each contestant runs it in a process of its own."""

from __future__ import annotations

import logging
import os
import time
from dataclasses import dataclass
from typing import Any, Literal
from unittest.mock import Mock

import numpy as np

import mdpipe as ds
from mdpipe._metrics import recorders
from mdpipe._metrics.window import Window

from . import service, work
from .catalogue import BATCH_SIZE, Job
from .consumer import touch_pages
from .loaders import mindspore_api


@dataclass(frozen=True)
class Workload:
    """One of docs/benchmarks.md by `name`, or else rows that wait and compute for the times given."""

    name: str
    step_s: float = 0.0  # the trainer's, a simulated wait
    wait_s: float = 0.0
    cpu_s: float = 0.0
    in_source: bool = False
    epoch_steps: int | None = None
    folder: str = ""
    concurrency: Literal["auto"] | None = None  # of a map that waits
    port: int = 0  # of the server that its rows are read from

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> tuple[int]:
        until_s = time.thread_time() + self.cpu_s
        while self.cpu_s and time.thread_time() < until_s:
            pass
        if self.wait_s:
            time.sleep(self.wait_s)
        return (index,)

    def dataset(self) -> Any:
        if self.concurrency or self.port:
            read = service.client(self.port) if self.port else work.FUNCTIONS[self.name]
            data = ds.NumpySlicesDataset(np.arange(len(self)), shuffle=False)
            data = data.map(read, concurrency=self.concurrency).batch(BATCH_SIZE)
        elif not self.wait_s and not self.cpu_s:
            data = mindspore_api.dataset(ds, Job(self.name, self.folder, "auto"))
        elif self.in_source:
            data = ds.GeneratorDataset(self, ["x"], shuffle=False).batch(BATCH_SIZE)
        else:
            data = ds.NumpySlicesDataset(np.arange(len(self))).map(self.__getitem__).batch(BATCH_SIZE)
        return data.take(self.epoch_steps) if self.epoch_steps else data


class Trainer:
    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0)
        self._iterator: Any = None
        logging.getLogger("mdpipe").addHandler(logging.NullHandler())

    def open(self, workload: Workload, mode: str, workers: int = 2, depth: int = 2, cores: int = 0) -> None:
        """`mode` is "off", "classic", "model", or "epoch" for the model with epoch cadence."""
        self.close()
        os.sched_setaffinity(0, sorted(self._cores)[: cores or None])
        ds.config.set_enable_autotune(mode != "off")
        ds.config.set_autotune_cache(0)  # pools and rings are compared here
        ds.config.set_autotune_policy("classic" if mode == "classic" else "model")
        ds.config.set_autotune_cadence("epoch" if mode == "epoch" else "auto")
        ds.config.set_num_parallel_workers(workers)
        ds.config.set_prefetch_size(depth)
        data, self._step_s, self._epoch = workload.dataset(), workload.step_s, 0
        self._began = time.perf_counter()
        self._iterator = data.create_tuple_iterator(output_numpy=True)

    def run(self, seconds: float, epochs: int | None = None) -> list[tuple[float, int]]:
        """When each step ended, counted from the iterator's creation, and its epoch."""
        steps: list[tuple[float, int]] = []
        while self._epoch != epochs and (len(steps) < 2 or steps[-1][0] - steps[0][0] < seconds):
            batch = next(self._iterator, None)
            if batch is None:
                self._epoch += 1
                continue
            touch_pages(batch)
            if self._step_s:
                time.sleep(self._step_s)
            steps.append((time.perf_counter() - self._began, self._epoch))
        return steps

    def rate(self, settle_s: float, seconds: float) -> float:
        """Steps a second, once what was prefetched has gone."""
        self.run(settle_s)
        steps = self.run(seconds)
        return (len(steps) - 1) / (steps[-1][0] - steps[0][0])

    def set_by_hand(self, workers: int, depth: int, wait: bool = True) -> None:
        """The op before the batch does the work in every workload."""
        ops, deadline = self.stats().ops, time.monotonic() + 10
        for op in ops:
            self._iterator.resize(op.name, prefetch_size=min(depth, 8) if op is ops[-1] else depth)
        self._iterator.resize(ops[-2].name, num_parallel_workers=workers)
        while wait and len(self.stats().ops[-2].pids) < workers and time.monotonic() < deadline:
            self.run(0.02)

    def stats(self) -> Any:
        return self._iterator.stats()

    def explain(self) -> str:
        return str(self._iterator.explain())

    def tuning_share(self, workload: Workload, seconds: float) -> tuple[float, int]:
        """The share of a core that sampling and deciding take, and the pool's size at the end."""
        recorder = Mock()  # a Profiler's file does not keep the tuner's own cost
        recorders.active = (recorder,)
        self.open(workload, "model", workers=64, depth=64)
        self.run(seconds)
        workers = self.stats().ops[-2].num_parallel_workers
        self.close()
        recorders.active = ()
        windows = [each for call in recorder.mock_calls for each in call.args if isinstance(each, Window)]
        return sum(each.tuning_cpu_s for each in windows) / sum(each.duration_s for each in windows), workers

    def close(self) -> None:
        if self._iterator is not None:
            self._iterator.close()
            self._iterator = None


_trainer: Trainer | None = None


def call(method: str, *arguments: Any, **options: Any) -> Any:
    global _trainer
    _trainer = _trainer or Trainer()
    return getattr(_trainer, method)(*arguments, **options)
