"""mdpipe with the whole pipeline on Ray, AutoTune on, and nothing else set."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mdpipe as ds

from .. import work
from ..catalogue import Job
from . import mindspore_api


def start(job: Job) -> Any:
    ds.config.set_enable_autotune(True)
    ds.config.set_autotune_cache(0)
    return mindspore_api.dataset(ds, job).distribute().create_tuple_iterator(output_numpy=True)


def batches(job: Job) -> Iterator[work.Batch]:
    with start(job) as epoch:
        while True:
            yield from epoch
