"""`jpeg` in tf.data's built-in ops, with `cache()` after the decoding and the shuffle after that."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from .. import work
from ..catalogue import Job
from . import with_tfdata


def _decoded(path: Any, label: Any) -> tuple[Any, Any]:
    return tf.image.decode_jpeg(tf.io.read_file(path), channels=3), label


def _augmented(image: Any, label: Any) -> tuple[Any, Any]:
    corner, size = with_tfdata.random_box(tf.shape(image))
    return with_tfdata.finish_photo(tf.ensure_shape(tf.slice(image, corner, size), (None, None, 3))), label


def batches(job: Job) -> Iterator[work.Batch]:
    paths, labels = map(list, zip(*work.jpeg_files(job.folder)))
    data = tf.data.Dataset.from_tensor_slices((paths, labels)).map(_decoded, tf.data.AUTOTUNE).cache()
    # Repeating before the shuffle keeps its buffer full, so no epoch waits for that.
    yield from with_tfdata.finish(data.repeat().shuffle(len(paths)), _augmented, job)
