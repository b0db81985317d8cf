"""PyTorch's DataLoader, over a data set of whole batches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import rows, work
from ..catalogue import Job


class _InSharedMemory:
    """A worker writes images where the trainer will read them. The default collation allocates so too."""

    def __init__(self, data: rows.Images) -> None:
        self.data = data

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        storage = torch.UntypedStorage._new_shared(self.data.dtype.itemsize * math.prod(self.data.shape))
        images = (
            torch.empty(0, dtype=getattr(torch, self.data.dtype.name)).set_(storage).view(self.data.shape)
        )
        return images, self.data.fill(number, images.numpy())


def _unchanged(batch: Any) -> Any:
    """A small array is pickled in less time than a tensor is shared."""
    return batch


def batches(job: Job) -> Iterator[work.Batch]:
    torch.set_num_threads(1)
    data = rows.open_batches(job)
    options = {"sampler": itertools.count(), "num_workers": job.workers, "collate_fn": _unchanged}
    if job.workers and isinstance(data, rows.Images):
        for images, labels in DataLoader(_InSharedMemory(data), batch_size=None, **options):
            yield images.numpy(), labels
    else:
        yield from data.deliver(DataLoader(data, batch_size=None, **options))
