"""What the supervisor measured over a stretch of time: all that a tuning policy may know."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class OpWindow:
    """One op. Counts and times are totals over the window and the pool; settings are those at its end."""

    name: str  # "MapOp(ID:3)"
    inputs: tuple[str, ...]  # the ops that feed it; none for a source
    workers: int
    depth: int  # prefetch_size, in slots
    min_workers: int = 1
    max_workers: int | None = None  # the user's cap; equal to min_workers when pinned
    sequential: bool = False  # a pool of one by nature
    remote: bool = False  # its workers use no local core or memory
    rows_per_step: float | None = None  # its output rows in one trainer step, where the plan can tell
    rows: int = 0  # output rows of the chunks that finished
    rows_taken: int = 0  # output rows that its consumer took
    chunks: int = 0
    busy_s: float = 0.0  # wall time inside those chunks, by the workers' own clocks
    cpu_s: float = 0.0  # CPU time for those chunks
    cold_chunks: int = 0  # a worker's first chunk: counted in rows, chunks, busy_s and cpu_s, and here
    cold_rows: int = 0
    cold_busy_s: float = 0.0
    cold_cpu_s: float = 0.0
    run_delay_s: float | None = None  # the part of busy_s spent waiting for a core; None where unknown
    output_bytes: int = 0  # written to its own ring
    occupancy: float = 0.0  # time-weighted mean of slots ready in order; can pass depth
    slot_bytes: int = 0  # size of a typical slot
    ring_bytes: int = 0  # shared memory that its ring holds, delivered batches left out
    worker_bytes: int = 0  # private memory of a typical worker; 0 until sampled
    starting: int = 0  # workers asked for and not yet running
    batches: bool = False  # its rows are batches of its input's
    concurrency: int = 1  # calls of the user's function that each worker may have in flight
    may_overlap: bool = False  # the user has given `concurrency`
    tunes_concurrency: bool = False  # it is "auto", and the function has not proved unable to overlap
    calls: int = 0  # counted only with `concurrency` or `retries`; a DataLoader's row is a batch of calls
    in_flight_s: float = 0.0  # the sum of those calls' durations
    retries: int = 0
    functions: tuple[str, ...] = ()  # the parts of its work; none unless it can take `concurrency`
    function_s: tuple[float, ...] = ()  # the time in each, on a sample of rows: only their ratios count
    includes: tuple[str, ...] = ()  # remote ops that have no pool, and run inside this one
    distinct_rows: int = 0  # that its passes choose from; 0 until that is known
    passes: int = 0  # that it has begun
    more_passes: bool = False  # another is known to follow
    decoded: int = 0  # images that the tuner's cache could hold, and did not
    decode_s: float = 0.0  # their CPU time
    decoded_bytes: int = 0  # the memory that they would take
    cache_hits: int = 0  # images that it did hold
    hit_s: float = 0.0
    cacheable: bool = False  # a `cache()` could follow it, unless it or an op before it draws
    varying_chunks: int = 0  # in which such an op was seen to draw, or to read the epoch
    result_bytes: int = 0  # of all the columns of such an op's rows
    offloadable: bool = False  # `offload=True` would leave its last transforms to a device

    @property
    def in_flight(self) -> int:
        """The calls that its pool may have in flight."""
        return self.workers * self.concurrency


@dataclass(frozen=True)
class Window:
    """One pipeline. A step is one item handed to the trainer: a batch, as a rule."""

    start_s: float  # since the pipeline started
    duration_s: float
    ops: tuple[OpWindow, ...]  # sources first; the last one's ring is the device connector
    epoch: int = 0  # counted from 0
    epoch_end: bool = False  # the trainer finished that epoch as the window closed
    steps: int = 0
    trainer_wait_s: float = 0.0  # blocked on the pipeline, a wait in progress included
    trainer_cpu_s: float = 0.0  # the whole trainer process
    supervisor_cpu_s: float = 0.0
    device_size: float = 0.0  # time-weighted mean of steps ready for the trainer, up to the capacity
    device_capacity: int = 1
    device_empty_s: float = 0.0
    tuning_cpu_s: float = 0.0  # the part of supervisor_cpu_s spent on sampling and deciding
    cache_bytes: int = 0  # of decoded images, at the window's end
    cache_room_bytes: int = 0  # the most that they may take


@dataclass(frozen=True)
class Budget:
    """One pipeline's share of the machine."""

    cores: float  # for workers, supervisor and trainer together
    memory_bytes: int  # for rings and workers' own memory
    processes: int  # workers in all pools
    remote_cores: float = 0.0
    strict_cores: bool = False  # the machine has more cores, so only pool sizes hold the pipeline to these


@dataclass(frozen=True)
class Verdict:
    """What limits a pipeline, as `explain()` says it."""

    text: str
    op: str | None  # the op that holds the trainer up; None when the network is the bottleneck
    window: Window  # the steady stretch that it was judged on
    budget: Budget
    advice: tuple[tuple[str, int, int], ...]  # each op's name, with the workers and depth that should do best


_OP_TOTALS = (
    *("rows", "rows_taken", "chunks", "busy_s", "cpu_s", "output_bytes", "calls", "in_flight_s", "retries"),
    *("cold_chunks", "cold_rows", "cold_busy_s", "cold_cpu_s"),
    *("decoded", "decode_s", "decoded_bytes", "cache_hits", "hit_s", "varying_chunks", "result_bytes"),
)
_TOTALS = (
    "duration_s",
    "steps",
    "trainer_wait_s",
    "trainer_cpu_s",
    "supervisor_cpu_s",
    "device_empty_s",
    "tuning_cpu_s",
)


def merge(windows: Sequence[Window]) -> Window:
    """Windows of one pipeline as one: totals add up, means are weighted by time, settings are the last's."""
    last = windows[-1]
    if len(windows) == 1:
        return last
    totals: dict[str, Any] = {name: sum(getattr(window, name) for window in windows) for name in _TOTALS}
    weights = [window.duration_s / (totals["duration_s"] or 1.0) for window in windows]
    return replace(
        last,
        start_s=windows[0].start_s,
        ops=tuple(_merge_op(parts, weights) for parts in zip(*(window.ops for window in windows))),
        device_size=sum(window.device_size * weight for window, weight in zip(windows, weights)),
        **totals,
    )


def _merge_op(parts: Sequence[OpWindow], weights: Sequence[float]) -> OpWindow:
    delays = [part.run_delay_s for part in parts if part.run_delay_s is not None]
    totals: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in _OP_TOTALS}
    return replace(
        parts[-1],
        run_delay_s=sum(delays) if delays else None,
        function_s=tuple(map(sum, zip(*(part.function_s for part in parts)))),
        occupancy=sum(part.occupancy * weight for part, weight in zip(parts, weights)),
        **totals,
    )
