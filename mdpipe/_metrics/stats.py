"""A snapshot of a pipeline, for its user."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class OpStats:
    """One op with a pool."""

    name: str
    """Such as "MapOp(ID:3)". IDs grow toward the source."""
    num_parallel_workers: int
    prefetch_size: int
    """How many finished slots may wait in its ring."""
    pids: tuple[int, ...] = ()
    occupancy: float = 0.0
    """How full its ring was lately, from 0 to 1. Low, behind a full ring, marks the slow op."""
    cpu_percent: float = 0.0
    """Lately, for each worker. Near 100 it computes; low in a slow op, it waits or lacks a core."""
    shared_bytes: int = 0
    """What its ring holds, without the batches that were delivered."""
    rows: int = 0
    """Rows that it has made, prefetched ones included."""
    restarts: int = 0
    """Workers that died and were replaced."""
    remote: bool = False
    """Whether its workers are Ray actors. It then has no `pids`."""
    actors: tuple[tuple[str, int], ...] = ()
    """For each actor that runs, its node's address and its pid there."""
    includes: tuple[str, ...] = ()
    """Remote ops before it that run inside its workers, and so are not listed themselves."""


@dataclass(frozen=True)
class BadRow:
    """A row that was skipped or replaced."""

    op: str
    index: int | None
    """Its index in its source."""
    path: str | None
    cause: str


@dataclass(frozen=True)
class Stats:
    """What `iterator.stats()` returns."""

    ops: tuple[OpStats, ...]
    """Sources first."""
    supervisor_pid: int | None = None
    """None in debug mode."""
    shared_bytes: int = 0
    """What all rings hold, without the batches that were delivered."""
    bottleneck: str | None = None
    """Either "data" or "network", or None until there is evidence."""
    steps: int = 0
    """Items delivered, over all epochs."""
    wait_s: float = 0.0
    """How long the trainer has waited for them."""
    bad_rows: tuple[BadRow, ...] = ()
    """Each once, in the order found; the first 10,000 are kept."""
