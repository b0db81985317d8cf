"""The limit for `cifar224`: a thread a core fills batches with a constant, and does nothing else."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .. import work
from ..catalogue import BATCH_SIZE, Job


def _filled(images: np.ndarray) -> work.Batch:
    images.view(np.uint8).fill(1)  # memset, without the GIL
    return (images,)


def batches(job: Job) -> Iterator[work.Batch]:
    shape = BATCH_SIZE, 3, work.SIDE, work.SIDE
    with ThreadPoolExecutor(job.workers) as pool:
        ahead = deque(pool.submit(_filled, np.empty(shape, np.float32)) for _ in range(2 * job.workers))
        while True:
            yield (batch := ahead.popleft().result())
            ahead.append(pool.submit(_filled, *batch))
