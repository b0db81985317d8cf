"""The ceiling for Python work: a process a core, each with its own rows and nothing to coordinate."""

from __future__ import annotations

import itertools
import multiprocessing
from collections.abc import Iterator
from typing import Any

from .. import rows, work
from ..catalogue import Job


def _work(job: Job, worker: int, results: Any) -> None:
    if job.pipeline == "text":
        import tokenizers

        tokenizers.set_max_threads(1)
    data = rows.open_batches(job)
    for number in itertools.count(worker, job.workers):
        results.put(data[number])


def batches(job: Job) -> Iterator[work.Batch]:
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for worker in range(job.workers):
        context.Process(target=_work, args=(job, worker, results), daemon=True).start()
    yield from rows.open_batches(job).deliver(results.get() for _ in itertools.count())
