"""Grain's Dataset API."""

from __future__ import annotations

from collections.abc import Iterator

import grain
from absl import flags

from .. import rows, work
from ..catalogue import Job


def batches(job: Job) -> Iterator[work.Batch]:
    flags.FLAGS.mark_as_parsed()  # its worker processes read flags
    source = rows.open_batches(job)
    data = grain.MapDataset.source(source).repeat()
    if job.setting == "default":
        stream = data.to_iter_dataset()
    else:
        threads = 0 if job.processes else job.workers
        stream = data.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=2 * threads))
    if job.processes:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(job.workers, per_worker_buffer_size=2))
    results = iter(stream)
    try:
        yield from source.deliver(results)
    finally:
        results.close()
