"""SPDL, which delivers batches as they are finished."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
from spdl.pipeline import PipelineBuilder

from .. import rows, work
from ..catalogue import BATCH_SIZE, LARGE_POOL, Job


def run(data: rows.Batches, job: Job) -> Iterator[work.Batch]:
    with (ProcessPoolExecutor if job.processes else ThreadPoolExecutor)(job.workers) as pool:
        # A worker needs a task waiting, or it idles while its result travels. In a large pool that is brief.
        tasks = job.workers if job.workers >= LARGE_POOL else 2 * job.workers
        builder = PipelineBuilder().add_source(itertools.count())
        builder = builder.pipe(data.__getitem__, concurrency=tasks, executor=pool).add_sink(4)
        pipeline = builder.build(num_threads=1)
        with pipeline.auto_stop():
            yield from data.deliver(pipeline)


def _on_the_event_loop(job: Job) -> Iterator[work.Batch]:
    values = work.numbers(job.pipeline).reshape(-1, BATCH_SIZE)

    async def fetch_batch(number: int) -> work.Batch:
        batch = np.empty(BATCH_SIZE, np.int64)
        for at, value in enumerate(values[number % len(values)]):
            batch[at] = await work.fetch_async(value)
        return (batch,)

    builder = PipelineBuilder().add_source(itertools.count()).pipe(fetch_batch, concurrency=job.workers)
    pipeline = builder.add_sink(64).build(num_threads=1)
    with pipeline.auto_stop():
        yield from pipeline


def batches(job: Job) -> Iterator[work.Batch]:
    if job.pipeline == "async":
        return _on_the_event_loop(job)
    return run(rows.open_batches(job), job)
