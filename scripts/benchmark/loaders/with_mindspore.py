"""MindSpore's dataset engine, with the shared per-row code or with its built-in image ops."""

from __future__ import annotations

from collections.abc import Iterator

import mindspore.dataset as ds

from .. import rows, work
from ..catalogue import Job
from . import mindspore_api


def batches(job: Job) -> Iterator[work.Batch]:
    ds.config.set_num_parallel_workers(job.workers)
    if job.built_in:
        data = mindspore_api.dataset(ds, job)
    else:
        source = rows.open_batches(job)
        columns = ["image", "label"] if isinstance(source, rows.Images) else ["x"]
        ds.config.set_prefetch_size(4)  # its unit is a row, which here is a whole batch
        data = ds.GeneratorDataset(
            source,
            columns,
            shuffle=False,
            num_parallel_workers=job.workers,
            python_multiprocessing=job.processes,
        )
    yield from data.repeat().create_tuple_iterator(num_epochs=1, output_numpy=True, do_copy=False)
