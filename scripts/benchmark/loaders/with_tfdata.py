"""tf.data, with the shared per-row code in `numpy_function`, or with its built-in image ops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from .. import rows, work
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


def random_box(shape: Any) -> tuple[Any, Any]:
    corner, size, _ = tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros((0, 0, 4)),
        min_object_covered=0,
        aspect_ratio_range=work.CROP_RATIO,
        area_range=work.CROP_AREA,
        use_image_if_no_bounding_boxes=True,
    )
    return corner, size


def finish_photo(crop: Any) -> Any:
    image = tf.image.random_flip_left_right(tf.image.resize(crop, (work.SIDE, work.SIDE)))
    return _finish(image, work.JPEG_MEAN, work.JPEG_STD)


def _jpeg(job: Job) -> tuple[Any, Any]:
    def row(path: Any, label: Any) -> tuple[Any, Any]:
        content = tf.io.read_file(path)
        corner, size = random_box(tf.image.extract_jpeg_shape(content))
        image = tf.image.decode_and_crop_jpeg(content, tf.concat([corner[:2], size[:2]], 0), channels=3)
        return finish_photo(image), label

    paths, labels = map(list, zip(*work.jpeg_files(job.folder)))
    return tf.data.Dataset.from_tensor_slices((paths, labels)).shuffle(len(paths)), row


def _shared_code(job: Job) -> tuple[Any, Any]:
    source = rows.open_batches(job)
    types = [tf.as_dtype(source.dtype), tf.int32] if isinstance(source, rows.Images) else [tf.int64]

    def batch(number: Any) -> tuple[Any, ...]:
        columns = tf.numpy_function(source.__getitem__, [number], types)
        return tuple(tf.nest.flatten(columns))

    return tf.data.Dataset.range(len(source)), batch


def batches(job: Job) -> Iterator[work.Batch]:
    build = _shared_code if not job.built_in else _jpeg if job.pipeline == "jpeg" else _cifar
    data, function = build(job)
    yield from finish(data.repeat(), function, job)


def finish(data: Any, function: Any, job: Job) -> Iterator[work.Batch]:
    options = tf.data.Options()
    options.deterministic = False
    if not job.tunes_itself:
        options.threading.private_threadpool_size = job.workers  # the default pool has a thread a core
    data = data.map(function, num_parallel_calls=job.workers or tf.data.AUTOTUNE)
    if job.built_in:
        data = data.batch(BATCH_SIZE, drop_remainder=True)
    data = data.prefetch(tf.data.AUTOTUNE if job.tunes_itself else 2)
    yield from data.with_options(options).as_numpy_iterator()
