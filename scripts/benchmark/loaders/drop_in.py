"""One torch dataset under either DataLoader: "auto" is mdpipe's, and a number of processes is torch's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .. import work
from ..catalogue import BATCH_SIZE, Job


def _cifar224(folder: str) -> Any:
    from torchvision import datasets, transforms

    dataset = datasets.CIFAR10.__new__(datasets.CIFAR10)  # its constructor accepts the real files alone
    records = np.concatenate(work.cifar_records(folder))
    dataset.data = np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    dataset.targets = records[:, 0].astype(np.int32)
    dataset.target_transform = None
    dataset.transform = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.Resize(work.SIDE),
            transforms.ToTensor(),
            transforms.Normalize(work.CIFAR_MEAN, work.CIFAR_STD),
        ]
    )
    return dataset


class _Remote(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 8_000_000

    def __getitem__(self, index: int) -> tuple[int]:
        return (work.fetch(2 * index),)


class _AsyncRemote(_Remote):
    async def __getitem__(self, index: int) -> tuple[int]:
        return (await work.fetch_async(2 * index),)


def batches(job: Job) -> Iterator[work.Batch]:
    torch.set_num_threads(1)
    images = job.pipeline == "cifar224"
    dataset = _cifar224(job.folder) if images else _AsyncRemote() if job.pipeline == "async" else _Remote()
    if job.tunes_itself:
        from mdpipe import config
        from mdpipe.torch import DataLoader

        if hasattr(config, "set_autotune_cache"):  # the tree given as --baseline may be too old
            config.set_autotune_cache(0)
        loader = DataLoader(
            dataset, BATCH_SIZE, images, **{"num_workers" if images else "concurrency": "auto"}
        )
    else:
        loader = torch.utils.data.DataLoader(
            dataset, BATCH_SIZE, images, num_workers=job.workers, persistent_workers=job.workers > 0
        )
    while True:
        for columns in loader:
            yield tuple(column.numpy() for column in columns)
