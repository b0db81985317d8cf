"""What every op is: picklable work that any back end can run on a task."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from mdpipe._ops.job import Job
from mdpipe._ops.seeding import prepare_seeding

Length = float | None
"""Rows in a pass: a whole number, ENDLESS, or None where only a run can tell."""

ENDLESS = math.inf


class Op(ABC):
    worker_init: Callable[[int], None] | None = None
    tolerates_connections = False  # forking with an open one draws a warning, not an error

    def length(self, inputs: Sequence[Length]) -> Length:
        return inputs[0]

    def fingerprint(self) -> Any:
        """Plain data that differs when a saved position would mean something else."""
        return None

    def user_code(self) -> list[Any]:
        return []

    def keeps_state(self) -> bool:
        """Whether running it changes an object of the user's in a way that its rows depend on."""
        return False

    def prepare(self) -> None:
        """Import and look up what is needed, once, before workers fork. Runs no user code."""
        self._found_generators = prepare_seeding(self.user_code())

    def start(self, worker: int, pool_size: int) -> None:
        """Called in each worker before its first task. A replaced worker has its predecessor's id."""
        vars(self).pop("_seeder", None)  # debug mode reuses an op, and `worker_init` may make generators
        if self.worker_init is not None:
            self.worker_init(worker)

    @abstractmethod
    def run(self, job: Job) -> None:
        """Do the job's units in order, as far as its limits allow."""

    def locate(self, position: int, index: int) -> str | None:
        """For a source: the file that holds the row with this key."""
        return None
