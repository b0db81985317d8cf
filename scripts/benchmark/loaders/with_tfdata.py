"""tf.data, with its native image ops. Python functions run through `numpy_function`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from .. import work
from ..catalogue import BATCH_SIZE, Job


def _finish(image: Any, mean: Any, std: Any) -> Any:
    planes = tf.transpose(tf.cast(image, tf.float32), (2, 0, 1))
    mean, std = (np.array(values, np.float32).reshape(3, 1, 1) for values in (mean, std))
    return (planes - mean) * (1 / std)


def _cifar(job: Job) -> tuple[Any, Any]:
    def row(image: Any, label: Any) -> tuple[Any, Any]:
        image = tf.image.random_crop(tf.pad(image, ((4, 4), (4, 4), (0, 0))), (32, 32, 3))
        image = tf.image.random_flip_left_right(image)
        # Normalising commutes with bilinear resizing, and is far cheaper on the small image.
        planes = _finish(image, np.multiply(work.CIFAR_MEAN, 255), np.multiply(work.CIFAR_STD, 255))
        if job.pipeline == "cifar224":
            planes = tf.image.resize(planes[..., None], (work.SIDE, work.SIDE))[..., 0]
        return planes, label

    records = np.concatenate(work.cifar_records(job.folder))
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    data = tf.data.Dataset.from_tensor_slices((images, records[:, 0].astype(np.int32)))
    return data.shuffle(len(records)), row


def _jpeg(job: Job) -> tuple[Any, Any]:
    def row(path: Any, label: Any) -> tuple[Any, Any]:
        content = tf.io.read_file(path)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(content),
            tf.zeros((0, 0, 4)),
            min_object_covered=0,
            aspect_ratio_range=work.CROP_RATIO,
            area_range=work.CROP_AREA,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.image.decode_and_crop_jpeg(content, tf.concat([corner[:2], size[:2]], 0), channels=3)
        image = tf.image.random_flip_left_right(tf.image.resize(image, (work.SIDE, work.SIDE)))
        return _finish(image, work.JPEG_MEAN, work.JPEG_STD), label

    paths, labels = map(list, zip(*work.jpeg_files(job.folder)))
    return tf.data.Dataset.from_tensor_slices((paths, labels)).shuffle(len(paths)), row


def _numbers(job: Job) -> tuple[Any, Any]:
    def row(value: Any) -> tuple[Any]:
        return (tf.numpy_function(work.FUNCTIONS[job.pipeline], [value], tf.int64),)

    return tf.data.Dataset.from_tensor_slices(work.numbers(job.pipeline)), row


def batches(job: Job) -> Iterator[work.Batch]:
    build = _numbers if job.pipeline in work.FUNCTIONS else _jpeg if job.pipeline == "jpeg" else _cifar
    data, row = build(job)
    options = tf.data.Options()
    options.deterministic = False
    if job.pipeline == "remote" and job.setting != "auto":
        options.threading.private_threadpool_size = job.workers  # the default pool has a thread a core
    calls = tf.data.AUTOTUNE if job.setting == "auto" else job.workers
    data = data.repeat().map(row, num_parallel_calls=calls).batch(BATCH_SIZE, drop_remainder=True)
    data = data.prefetch(tf.data.AUTOTUNE if job.setting == "auto" else 2)
    yield from data.with_options(options).as_numpy_iterator()
