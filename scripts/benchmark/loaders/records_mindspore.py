"""MindSpore's own readers. A setting is such as "2 threads, prefetch 16"."""

from __future__ import annotations

from collections.abc import Iterator

import mindspore.dataset as ds

from .. import work
from ..catalogue import Job
from . import records_api


def batches(job: Job) -> Iterator[work.Batch]:
    ds.config.set_num_parallel_workers(job.workers)
    ds.config.set_prefetch_size(int(job.setting.split()[-1]))
    return records_api.batches(ds, job)
