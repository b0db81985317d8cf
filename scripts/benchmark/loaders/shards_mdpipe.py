"""mdpipe on tar shards, with its defaults."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator

import mdpipe as ds

from .. import work
from ..catalogue import BATCH_SIZE, Job
from .mindspore_api import jpeg_steps


def batches(job: Job) -> Iterator[work.Batch]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache  # It starts with no index, as webdataset does.
        if job.pipeline == "jpeg":
            data = ds.WebDataset(job.folder, ["jpg", "cls"]).map(jpeg_steps(ds.vision), "jpg")
        else:
            data = ds.WebDataset(job.folder, ["cls", "bin"])
        with data.batch(BATCH_SIZE, drop_remainder=True).create_tuple_iterator(output_numpy=True) as epoch:
            while True:
                yield from epoch
