"""Ray Data: the shared per-row code, which writes each image straight into its batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import ray.data

from .. import rows, work
from ..catalogue import BATCH_SIZE, Job

_ROWS_PER_TASK = 256
_TASKS = 400


def batches(job: Job) -> Iterator[work.Batch]:
    def load(numbers: dict[str, Any]) -> dict[str, Any]:
        data: Any = rows.open_batches(job)
        indices = np.random.randint(data.rows, size=len(numbers["id"])).tolist()
        images = np.empty((len(indices), *data.shape[1:]), np.float32)
        return {"image": images, "label": np.array(list(map(data.write, indices, images)), np.int32)}

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # A block is then one batch, which reaches the consumer without a copy.
    context.target_max_block_size = BATCH_SIZE * (3 * work.SIDE**2 * 4 + 4)
    numbers = ray.data.range(_TASKS * _ROWS_PER_TASK, override_num_blocks=_TASKS)
    dataset = numbers.map_batches(load, batch_size=BATCH_SIZE)
    while True:
        for batch in dataset.iter_batches(batch_size=BATCH_SIZE):
            yield batch["image"], batch["label"]
