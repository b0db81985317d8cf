"""PyTorch's DataLoader; for text, over a streaming Hugging Face data set."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import rows, work
from ..catalogue import BATCH_SIZE, Job


def _text(job: Job) -> Any:
    import datasets

    tokenise = work.Tokenise(job.folder)
    texts = datasets.load_dataset(
        "parquet", data_files=work.text_files(job.folder), columns=["text"], split="train", streaming=True
    )
    return texts.map(
        lambda group: {"ids": rows.pack(tokenise(group))},
        input_columns="text",
        remove_columns="text",
        batched=True,
        batch_size=256,
    )


def batches(job: Job) -> Iterator[work.Batch]:
    torch.set_num_threads(1)
    if job.pipeline == "text":
        loader = DataLoader(
            _text(job), BATCH_SIZE, num_workers=job.workers, persistent_workers=job.workers > 0
        )
        while True:
            for batch in loader:
                yield (batch["ids"].numpy(),)
    data: Any = rows.open_rows(job)
    for columns in DataLoader(data, batch_sampler=data.index_batches(), num_workers=job.workers):
        yield tuple(column.numpy() for column in columns)
