"""mdpipe, with nothing set but AutoTune or, on rows that wait, `concurrency="auto"`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import mdpipe as ds

from .. import work
from ..catalogue import BATCH_SIZE, WAITING, Job
from . import mindspore_api


def _to_the_hand_off(data: ds.Dataset) -> Iterator[work.Batch]:
    """What `tensors` and `arrays` get, and would copy to their device."""
    from mdpipe.dataset._handoff import Batches

    with Batches(data, lambda item: lambda: (item[0].array, item[1]), 0, False, offloads=True) as epoch:
        while True:
            yield from epoch


def batches(job: Job) -> Iterator[work.Batch]:
    # The tree given as --baseline may be too old to have the argument.
    overlaps = job.pipeline in WAITING and "concurrency" in inspect.signature(ds.Dataset.map).parameters
    ds.config.set_enable_autotune(not overlaps)
    if hasattr(ds.config, "set_autotune_cache"):  # likewise. No peer caches here
        ds.config.set_autotune_cache(0)
    if overlaps:
        data = ds.NumpySlicesDataset({"x": work.numbers(job.pipeline)}, shuffle=False)
        data = data.map(work.FUNCTIONS[job.pipeline], "x", concurrency="auto").batch(BATCH_SIZE, True)
    elif job.pipeline == "text":
        texts = ds.ParquetDataset(work.text_files(job.folder), columns=["text"], shuffle=False)
        ids = texts.map(work.Tokenise(job.folder), "text", "ids", batched=True)
        data = ids.pack("ids", work.BLOCK_TOKENS).batch(BATCH_SIZE)
    else:
        data = mindspore_api.dataset(ds, job)
    if job.pipeline == "offload":
        yield from _to_the_hand_off(data)
    with data.create_tuple_iterator(output_numpy=True) as epoch:
        while True:
            yield from epoch
