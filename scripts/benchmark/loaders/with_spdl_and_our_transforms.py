"""SPDL calls the very transforms that mdpipe runs, so the two differ only in how those are run."""

from __future__ import annotations

from collections.abc import Iterator

from mdpipe import transforms, vision

from .. import rows, work
from ..catalogue import Job
from . import mindspore_api, with_spdl


class _Cifar(rows.Cifar):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.transform = transforms.Compose(mindspore_api.cifar_steps(vision, job))

    def write(self, index: int, out: rows.Image) -> int:
        images, row = self.places[index]
        # A direct call takes no place to write to. One call for the whole batch is no faster.
        out[...] = self.transform(images[row].transpose(1, 2, 0))
        return int(self.labels[index])


def batches(job: Job) -> Iterator[work.Batch]:
    return with_spdl.run(_Cifar(job), job)
