"""No loader: one process and one thread, which writes each image straight into its batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from .. import rows, work
from ..catalogue import BATCH_SIZE, Job


def _text(job: Job) -> Iterator[work.Batch]:
    import pyarrow.parquet as pq
    import tokenizers

    tokenizers.set_max_threads(1)
    tokenise = work.Tokenise(job.folder)
    blocks = np.empty((0, work.BLOCK_TOKENS), np.int64)
    for path in itertools.cycle(work.text_files(job.folder)):
        for group in pq.ParquetFile(path).iter_batches(256, columns=["text"], use_threads=False):
            blocks = np.concatenate([blocks, rows.pack(tokenise(group["text"].to_pylist()))])
            while len(blocks) >= BATCH_SIZE:
                yield (blocks[:BATCH_SIZE],)
                blocks = blocks[BATCH_SIZE:]


def batches(job: Job) -> Iterator[work.Batch]:
    if job.pipeline == "text":
        yield from _text(job)
    data = rows.open_rows(job)
    for indices in data.index_batches():
        if isinstance(data, rows.ImageRows):
            images = np.empty((BATCH_SIZE, *data.shape), np.float32)
            yield images, np.array(list(map(data.write, indices, images)), np.int32)
        else:
            yield data.batch(indices)
