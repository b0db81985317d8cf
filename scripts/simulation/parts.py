"""What a simulated job is made of: its ops, their pools, and the trainer."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mdpipe._runtime.supervisor.chunking import Chunker
from mdpipe._schedule.stage import Stage


@dataclass
class Op:
    """Costs are for one row. Any field may be changed while the simulation runs."""

    cpu_s: float = 0.0
    wait_s: float = 0.0
    workers: int = 2
    depth: int = 2
    sequential: bool = False
    max_workers: int | None = None
    served: float = math.inf  # how many waits its service can serve at once
    warm_up_s: float = 0.0  # added to each worker's first chunk
    row_bytes: int = 1000
    worker_bytes: int = 4 * 2**20
    cache_bytes: int = 0  # that each worker fills on top of that,
    cache_s: float = 1.0  # in this many seconds
    concurrency: int | None = None  # None: it has not opted in
    auto: bool = False  # the concurrency is tuned
    decode_s: float = 0.0  # the part of cpu_s that the tuner's cache can save,
    hit_s: float = 0.0  # at this cost,
    image_bytes: int = 0  # and in this much memory
    images_change: bool = False  # from one epoch to the next


@dataclass
class Trainer:
    cpu_s: float = 0.0
    wait_s: float = 0.0  # on its accelerator
    batch: int = 32
    epoch_steps: int | None = None
    epochs: int | None = None  # that the pipeline was told of
    pause_s: float = 0.0  # after each epoch


@dataclass
class Pool:
    op: Op
    name: str
    started: int
    cold: int
    stage: Stage
    chunker: Chunker
    position: int = 0  # rows given out so far
    busy: int = 0
    waiting: int = 0  # calls at its service
    queue: deque[Callable[[], None]] = field(default_factory=deque)  # overlapped calls that it has not begun
    born_s: list[float] = field(default_factory=list)  # of each worker, oldest first
    gathered: int = 0  # rows of its next chunk
    ready: deque[int] = field(default_factory=deque)  # the rows left in each slot
    flight: deque[list[int]] = field(default_factory=deque)  # [rows, finished], oldest first
    changed_s: float = 0.0
    totals: dict[str, Any] = field(default_factory=lambda: defaultdict(int))
