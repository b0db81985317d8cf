"""The ModelZoo CIFAR-10 pipeline, and an augmentation written as users write them."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import mdpipe as ds
from mdpipe import transforms, vision

_SIDE = 224
_HOLE = 56


def jitter_and_cutout(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Random brightness, colour balance and contrast, then a grey square at a random place."""
    brightness, contrast = np.random.uniform(0.8, 1.2, 2).tolist()
    balance = np.random.uniform(0.9, 1.1, 3).astype(np.float32)
    pixels = image.astype(np.float32)
    pixels *= brightness * balance
    grey = pixels.mean()
    pixels *= contrast
    pixels += (1 - contrast) * grey
    top, left = np.random.randint(0, _SIDE - _HOLE, 2)
    pixels[top : top + _HOLE, left : left + _HOLE] = grey
    pixels.clip(0, 255, out=pixels)
    return pixels.astype(np.uint8)


def _finish(data: Any, first_steps: list[Any]) -> Any:
    normalize = vision.Normalize((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))
    steps = [*first_steps, vision.Rescale(1 / 255, 0), normalize, vision.HWC2CHW()]
    return data.map(transforms.TypeCast(np.int32), "label").map(steps, "image")


def for_training(folder: str, batch_size: int, augment: bool, latency_ms: float) -> Any:
    def wait_for_storage(image: Any) -> Any:
        time.sleep(latency_ms / 1000)
        return image

    data = ds.Cifar10Dataset(folder, usage="train", shuffle=True)
    if len(data) < batch_size:
        raise ValueError(f"--batch-size is {batch_size}, but there are only {len(data)} training images")
    steps: list[Any] = [
        vision.RandomCrop((32, 32), (4, 4, 4, 4)),
        vision.RandomHorizontalFlip(0.5),
        vision.Resize((_SIDE, _SIDE)),
    ]
    if augment:
        steps.append(jitter_and_cutout)
    rows = data.map(wait_for_storage, "image") if latency_ms else data
    return _finish(rows, steps).batch(batch_size, drop_remainder=True)


def for_testing(folder: str) -> Any:
    data = ds.Cifar10Dataset(folder, usage="test", shuffle=False)
    return _finish(data, [vision.Resize((_SIDE, _SIDE))]).batch(32)
