"""mdpipe, with AutoTune on and nothing else set."""

from __future__ import annotations

from collections.abc import Iterator

import mdpipe as ds

from .. import work
from ..catalogue import BATCH_SIZE, Job
from . import mindspore_api


def batches(job: Job) -> Iterator[work.Batch]:
    ds.config.set_enable_autotune(True)
    if job.pipeline == "text":
        texts = ds.ParquetDataset(work.text_files(job.folder), columns=["text"], shuffle=False)
        ids = texts.map(work.Tokenise(job.folder), "text", "ids", batched=True)
        data = ids.pack("ids", work.BLOCK_TOKENS).batch(BATCH_SIZE)
    else:
        data = mindspore_api.dataset(ds, job)
    with data.create_tuple_iterator(output_numpy=True) as epoch:
        while True:
            yield from epoch
