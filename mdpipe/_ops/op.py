"""What every op is: picklable work that any back end can run on a task."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mdpipe._calls.coroutines import call_now
from mdpipe._ops.context import TaskContext
from mdpipe._plan.traits import Traits
from mdpipe._seeding.seeder import prepare_seeding

Length = float | None
"""Rows in a pass: a whole number, ENDLESS, or None where only a run can tell."""

ENDLESS = math.inf


class Shard(NamedTuple):
    count: int = 1  # type: ignore[assignment]
    number: int = 0
    exact: bool = False


class Op(ABC):
    row_wise = False  # each row is made from one input row alone, so its input may be cut or shared out first
    reorders = False  # it gives each input row once, in an order that does not depend on their values
    unbatches = False  # its rows are no batches, even where its input's are
    worker_init: Callable[[int], None] | None = None
    tolerates_connections = False  # forking with an open one draws a warning, not an error

    @abstractmethod
    def traits(self) -> Traits:
        """Its kind, from `_schedule`, with what it declares about itself."""

    def draws_order(self) -> bool:
        """Whether the order of its rows may differ from one epoch to the next."""
        return False

    def shard(self) -> Shard:
        """For a source: which share of the rows it reads."""
        return Shard()

    def function_names(self) -> tuple[str, ...]:
        """The parts of its work, if the user could give it `concurrency`.

        Where there are several, it reports their times in `task.function_s`.
        """
        return ()

    def batch_size(self) -> int | None:
        """What was given to `batch`, or -1 if that is a function."""
        return None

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
            call_now(self.worker_init, worker)

    def run(self, task: TaskContext) -> None:
        """Do the job's units in order, as far as its limits allow."""
        raise NotImplementedError

    def locate(self, position: int, index: int) -> str | None:
        """For a source: the file that holds the row with this key."""
        return None
