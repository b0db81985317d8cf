"""SPDL, which delivers batches as they are finished."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np
from spdl.pipeline import PipelineBuilder

from .. import rows, work
from ..catalogue import BATCH_SIZE, LARGE_POOL, WAITING, Job

_GROUP = 64


def run(data: rows.Batches, job: Job) -> Iterator[work.Batch]:
    with (ProcessPoolExecutor if job.processes else ThreadPoolExecutor)(job.workers) as pool:
        # A worker needs a task waiting, or it idles while its result travels. In a large pool that is brief.
        tasks = job.workers if job.workers >= LARGE_POOL else 2 * job.workers
        builder = PipelineBuilder().add_source(itertools.count())
        builder = builder.pipe(data.__getitem__, concurrency=tasks, executor=pool)
        yield from data.deliver(_results(builder, job))


def _results(builder: Any, job: Job) -> Iterator[Any]:
    """Each item that is taken costs a trip through the event loop, so small batches are taken in groups."""
    group = _GROUP if job.pipeline in ("tiny", *WAITING) else 1
    pipeline = (builder.aggregate(group) if group > 1 else builder).add_sink(4).build(num_threads=1)
    with pipeline.auto_stop():
        yield from itertools.chain.from_iterable(pipeline) if group > 1 else pipeline


def _on_the_event_loop(job: Job) -> Iterator[work.Batch]:
    values = work.numbers(job.pipeline).reshape(-1, BATCH_SIZE)

    async def fetch_batch(number: int) -> work.Batch:
        batch = np.empty(BATCH_SIZE, np.int64)
        for at, value in enumerate(values[number % len(values)]):
            batch[at] = await work.fetch_async(value)
        return (batch,)

    async def gather_batch(number: int) -> work.Batch:
        """SPDL looks through all of its tasks whenever one ends, so fewer and wider ones may do better."""
        return (np.array(await asyncio.gather(*map(work.fetch_async, values[number % len(values)]))),)

    fetch = gather_batch if "batches" in job.setting else fetch_batch
    builder = PipelineBuilder().add_source(itertools.count()).pipe(fetch, concurrency=job.workers)
    return _results(builder, job)


def batches(job: Job) -> Iterator[work.Batch]:
    if job.pipeline == "async":
        return _on_the_event_loop(job)
    return run(rows.open_batches(job), job)
