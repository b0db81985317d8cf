"""SPDL, which delivers batches as they are finished."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from spdl.pipeline import PipelineBuilder

from .. import rows, work
from ..catalogue import LARGE_POOL, Job


def run(data: rows.Batches, job: Job) -> Iterator[work.Batch]:
    with (ProcessPoolExecutor if job.processes else ThreadPoolExecutor)(job.workers) as pool:
        # A worker needs a task waiting, or it idles while its result travels. In a large pool that is brief.
        tasks = job.workers if job.workers >= LARGE_POOL else 2 * job.workers
        builder = PipelineBuilder().add_source(itertools.count())
        builder = builder.pipe(data.__getitem__, concurrency=tasks, executor=pool).add_sink(4)
        pipeline = builder.build(num_threads=1)
        with pipeline.auto_stop():
            yield from data.deliver(pipeline)


def batches(job: Job) -> Iterator[work.Batch]:
    return run(rows.open_batches(job), job)
