"""SPDL. A task is a batch of rows, which spares it the cost of scheduling each row."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from spdl.pipeline import PipelineBuilder

from .. import rows, work
from ..catalogue import Job


def batches(job: Job) -> Iterator[work.Batch]:
    data = rows.open_rows(job)
    with ProcessPoolExecutor(job.workers) if job.processes else contextlib.nullcontext() as pool:
        # A process needs a task waiting, or it idles while its result travels.
        tasks = 2 * job.workers if job.processes else job.workers
        builder = PipelineBuilder().add_source(data.index_batches())
        builder = builder.pipe(data.batch, concurrency=tasks, executor=pool).add_sink(4)
        pipeline = builder.build(num_threads=job.workers)
        with pipeline.auto_stop():
            yield from pipeline
