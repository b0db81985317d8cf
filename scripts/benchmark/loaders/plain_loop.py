"""No loader: one process and one thread."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from .. import rows, work
from ..catalogue import Job


def batches(job: Job) -> Iterator[work.Batch]:
    if job.pipeline == "text":
        import tokenizers

        tokenizers.set_max_threads(1)
    data = rows.open_batches(job)
    yield from data.deliver(map(data.__getitem__, itertools.count()))
