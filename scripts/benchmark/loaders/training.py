"""A real training loop: each batch has been through a step of the demo's ResNet before it is given on."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

import torch

from mdpipe.demo._resnet import ResNet

from .. import work
from ..catalogue import Job
from . import drop_in, with_mdpipe

waited_s = 0.0  # for data, in all


def batches(job: Job) -> Iterator[work.Batch]:
    global waited_s
    with contextlib.closing((with_mdpipe if job.built_in else drop_in).batches(job)) as data:
        batch = next(data)
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        model = ResNet(10**6)
        while True:
            model.step(*batch)
            yield batch
            began = time.perf_counter()
            batch = next(data)
            waited_s += time.perf_counter() - began
