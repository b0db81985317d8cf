"""Record files through the API that mdpipe and MindSpore share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .. import record_data, work
from ..catalogue import BATCH_SIZE, Job


def batches(ds: Any, job: Job) -> Iterator[work.Batch]:
    kind, rows, order = job.pipeline.split(", ")
    source = ds.MindDataset if kind == "MindRecord" else ds.TFRecordDataset
    more = {"columns_list": ["label", "image"]} if rows == "photos" else {}
    data = source(record_data.paths(job.folder), shuffle=order == "shuffled", **more)
    if rows == "tokens":
        data = data.batch(BATCH_SIZE, drop_remainder=True)
    items = data.repeat().create_tuple_iterator(num_epochs=1, output_numpy=True, do_copy=False)
    # Files of unequal length make no batch, so a photograph counts as a batch of one.
    yield from items if rows == "tokens" else ((label.reshape(1), image) for label, image in items)
