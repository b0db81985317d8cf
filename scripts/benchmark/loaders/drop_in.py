"""One torch dataset under either DataLoader: "auto" is mdpipe's, and a number of processes is torch's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .. import work
from ..catalogue import BATCH_SIZE, Job


def _cifar224() -> Any:
    from torchvision import datasets, transforms

    dataset = datasets.CIFAR10.__new__(datasets.CIFAR10)  # its constructor accepts the real files alone
    dataset.data = np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8)
    dataset.targets = [row % 10 for row in range(len(dataset.data))]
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
        return 10_000_000

    def __getitem__(self, index: int) -> tuple[int]:
        return (work.fetch(index),)


def batches(job: Job) -> Iterator[work.Batch]:
    torch.set_num_threads(1)
    images = job.pipeline == "cifar224"
    dataset = _cifar224() if images else _Remote()
    if job.setting == "auto":
        from mdpipe.torch import DataLoader

        loader = DataLoader(dataset, BATCH_SIZE, images, num_workers="auto")
    else:
        loader = torch.utils.data.DataLoader(dataset, BATCH_SIZE, images, num_workers=job.workers)
    while True:
        for columns in loader:
            yield tuple(column.numpy() for column in columns)
