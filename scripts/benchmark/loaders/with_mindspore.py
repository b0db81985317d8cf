"""MindSpore's dataset engine, with its native image ops."""

from __future__ import annotations

from collections.abc import Iterator

import mindspore.dataset as ds

from .. import work
from ..catalogue import Job
from . import mindspore_api


def batches(job: Job) -> Iterator[work.Batch]:
    if job.setting == "auto":
        ds.config.set_enable_autotune(True)
        data = mindspore_api.dataset(ds, job)
    else:
        ds.config.set_num_parallel_workers(job.workers)
        data = mindspore_api.dataset(ds, job, python_multiprocessing=job.processes)
    yield from data.repeat().create_tuple_iterator(num_epochs=1, output_numpy=True, do_copy=False)
