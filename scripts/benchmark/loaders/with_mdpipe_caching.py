"""`jpeg` with AutoTune. The setting is "auto", or "auto N" for a cache of at most N bytes."""

from __future__ import annotations

from collections.abc import Iterator

import mdpipe as ds

from .. import work
from ..catalogue import Job
from . import mindspore_api


def batches(job: Job) -> Iterator[work.Batch]:
    ds.config.set_seed(0)  # so that streams can be compared
    ds.config.set_enable_autotune(True)
    limit = job.setting.removeprefix("auto")
    ds.config.set_autotune_cache(int(limit) if limit else None)
    # With `num_epochs` the cache begins to fill in the first epoch, which is the dearer case for that epoch.
    with mindspore_api.dataset(ds, job).create_tuple_iterator(num_epochs=10**6, output_numpy=True) as epoch:
        while True:
            yield from epoch
