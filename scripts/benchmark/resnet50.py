"""Trains a ResNet-50 on JPEG files. Run as `python -m benchmark.resnet50 LOADER FOLDER SECONDS`.

It prints JSON: the steps a second, and the share of the time in which the loop waited for data.
"""

from __future__ import annotations

import itertools
import json
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torchvision
from torchvision import transforms

from . import work
from .loaders.mindspore_api import jpeg_steps

ON_GPU = torch.cuda.is_available()
DEVICE, BATCH_SIZE, WARM_STEPS = ("cuda", 128, 20) if ON_GPU else ("cpu", 4, 1)


def _epochs(loader: str, folder: str) -> Iterable[Any]:
    """`loader` is "mdpipe", "drop-in", or the number of torch's workers."""
    if loader == "mdpipe":
        import mdpipe as ds
        from mdpipe.torch import tensors

        ds.config.set_enable_autotune(True)
        ds.config.set_autotune_cache(0)
        images = ds.ImageFolderDataset(folder).map(jpeg_steps(ds.vision), "image", offload=True)
        return tensors(images.batch(BATCH_SIZE, drop_remainder=True), DEVICE, channels_last=True)
    steps = [
        transforms.RandomResizedCrop(work.SIDE),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(np.divide(work.JPEG_MEAN, 255), np.divide(work.JPEG_STD, 255)),
    ]
    dataset = torchvision.datasets.ImageFolder(folder, transforms.Compose(steps))
    options = {"shuffle": True, "drop_last": True, "pin_memory": ON_GPU, "persistent_workers": True}
    if loader == "drop-in":
        from mdpipe.torch import DataLoader

        return DataLoader(dataset, BATCH_SIZE, num_workers="auto", **options)
    return torch.utils.data.DataLoader(dataset, BATCH_SIZE, num_workers=int(loader), **options)


def main(loader: str, folder: str, seconds: float) -> dict[str, Any]:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50(num_classes=10).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    batches = itertools.chain.from_iterable(itertools.repeat(_epochs(loader, folder)))

    def step() -> float:
        began = time.perf_counter()
        images, labels = next(batches)
        waited_s = time.perf_counter() - began
        images = images.to(DEVICE, non_blocking=True, memory_format=torch.channels_last)
        with torch.autocast(DEVICE, enabled=ON_GPU):
            loss = torch.nn.functional.cross_entropy(model(images), labels.to(DEVICE, torch.int64))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()  # waits for the device, so that a wait for data is one in which it idles
        return waited_s

    for _ in range(WARM_STEPS):
        step()
    waits, began = [], time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        waits.append(step())
    return {
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
        "batch_size": BATCH_SIZE,
        "steps_a_second": len(waits) / elapsed,
        "waited": sum(waits) / elapsed,
    }


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], sys.argv[2], float(sys.argv[3]))))
