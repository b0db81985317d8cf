"""mdpipe on record files, with its defaults."""

from __future__ import annotations

from collections.abc import Iterator

import mdpipe as ds

from .. import work
from ..catalogue import Job
from . import records_api


def batches(job: Job) -> Iterator[work.Batch]:
    return records_api.batches(ds, job)
