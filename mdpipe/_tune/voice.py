"""Whom the tuner speaks to, and that user's names for the settings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from mdpipe._metrics.window import OpWindow


class Voice(NamedTuple):
    brief: bool = False  # the user gave some argument as "auto", and did not ask for AutoTune's log
    loader: bool = False  # the pipeline serves a DataLoader
    cluster: str | None = None  # the name of the place where remote ops run

    def subject(self, op: str) -> str:
        return "the dataset" if self.loader else op


def prefetch_factor(op: OpWindow) -> int:
    """The least that gives a DataLoader this depth. The batch that each worker is making counts as one."""
    return op.depth if op.sequential else math.ceil((op.depth - 1) / op.workers) + 1


def loader_arguments(ops: Sequence[OpWindow]) -> str:
    """The arguments that give a DataLoader these sizes. An iterable dataset has an op for each worker."""
    overlap = f", concurrency={ops[0].concurrency}" if ops[0].may_overlap else ""
    workers = sum(op.workers for op in ops)
    return f"num_workers={workers}, prefetch_factor={max(map(prefetch_factor, ops))}{overlap}"
