"""The epoch that a user's function is working for, which prefetching puts ahead of the trainer's."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class TaskEpoch:
    number: int
    was_read: bool = False  # then the task's rows may differ from one epoch to the next
    drew: bool = False  # from `rng()`, which has the same effect


running: ContextVar[TaskEpoch | None] = ContextVar("mdpipe_epoch", default=None)


def epoch() -> int:
    """Return the epoch of the row being processed, counted from 0.

    It is right for rows that are prefetched, and after `set_epoch` or a resume. A `repeat` does not count.
    Outside a function that a dataset's op calls, it is a RuntimeError.
    """
    if (found := running.get()) is None:
        raise RuntimeError(
            "epoch() is known only inside a function that a dataset's op calls, and not in the training "
            "loop, a sampler, a DataLoader's dataset, or a thread that the function started"
        )
    found.was_read = True
    return found.number
