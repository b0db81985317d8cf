"""DALI's CPU pipeline, on its built-in ops."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from nvidia.dali import fn, pipeline_def, types

from .. import work
from ..catalogue import BATCH_SIZE, Job


def _cifar(job: Job) -> tuple[Any, Any]:
    records = np.concatenate(work.cifar_records(job.folder))
    pixels = np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    classes = records[:, 0].astype(np.int32)

    def source() -> Iterator[work.Batch]:
        for epoch in itertools.count():
            order = np.random.default_rng(epoch).permutation(len(pixels))
            for rows in order[: len(order) - len(order) % BATCH_SIZE].reshape(-1, BATCH_SIZE):
                yield pixels[rows], classes[rows]

    images, labels = fn.external_source(source(), num_outputs=2, layout=["HWC", ""])
    corner = fn.random.uniform(values=list(range(-4, 5)), shape=[2], dtype=types.INT32)
    images = fn.slice(images, start=corner, shape=(32, 32), axes=(0, 1), out_of_bounds_policy="pad")
    if job.pipeline == "offload":
        images = fn.flip(images, horizontal=fn.random.coin_flip())
    else:  # Normalising commutes with bilinear resizing, and is far cheaper on the small image.
        mean, std = ([255 * value for value in each] for each in (work.CIFAR_MEAN, work.CIFAR_STD))
        images = fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip())
    if job.pipeline != "cifar32":
        images = fn.resize(images, size=(work.SIDE, work.SIDE), antialias=False)
    return images, labels


def _jpeg(job: Job) -> tuple[Any, Any]:
    files, labels = fn.readers.file(file_root=job.folder, shuffle_after_epoch=True)
    images = fn.decoders.image_random_crop(
        files, random_area=work.CROP_AREA, random_aspect_ratio=work.CROP_RATIO
    )
    images = fn.resize(images, size=(work.SIDE, work.SIDE), antialias=False)
    flip = fn.random.coin_flip()
    return fn.crop_mirror_normalize(images, mean=work.JPEG_MEAN, std=work.JPEG_STD, mirror=flip), labels[0]


def batches(job: Job) -> Iterator[work.Batch]:
    define = pipeline_def(lambda: _jpeg(job) if job.pipeline == "jpeg" else _cifar(job))
    pipeline = define(batch_size=BATCH_SIZE, num_threads=job.workers, device_id=None, exec_dynamic=True)
    while True:
        yield tuple(np.asarray(output.as_tensor()) for output in pipeline.run())
