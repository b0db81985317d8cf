"""The pipelines in the API that MindSpore and mdpipe share."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import work
from ..catalogue import BATCH_SIZE, Job


def cifar_steps(vision: Any, job: Job) -> list[Any]:
    return [
        vision.RandomCrop((32, 32), (4, 4, 4, 4)),
        vision.RandomHorizontalFlip(0.5),
        *([vision.Resize((work.SIDE, work.SIDE))] if job.pipeline != "cifar32" else []),
        vision.Rescale(1 / 255, 0),
        vision.Normalize(work.CIFAR_MEAN, work.CIFAR_STD),
        vision.HWC2CHW(),
    ]


def jpeg_steps(vision: Any) -> list[Any]:
    return [
        vision.RandomCropDecodeResize(work.SIDE, work.CROP_AREA, work.CROP_RATIO),
        vision.RandomHorizontalFlip(0.5),
        vision.Normalize(work.JPEG_MEAN, work.JPEG_STD),
        vision.HWC2CHW(),
    ]


def dataset(ds: Any, job: Job) -> Any:
    vision = ds.vision
    if job.pipeline in work.FUNCTIONS:
        data = ds.NumpySlicesDataset({"x": work.numbers(job.pipeline)}, shuffle=False)
        data = data.map(work.FUNCTIONS[job.pipeline], "x")
    elif job.pipeline == "jpeg":
        data = ds.ImageFolderDataset(job.folder, shuffle=True).map(jpeg_steps(vision), "image")
    else:
        steps = cifar_steps(vision, job)
        data = ds.Cifar10Dataset(job.folder, usage="train", shuffle=True)
        data = data.map(ds.transforms.TypeCast(np.int32), "label").map(
            steps, "image", offload=job.pipeline == "offload" or None
        )
    return data.batch(BATCH_SIZE, drop_remainder=True)
