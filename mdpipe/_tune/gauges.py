"""Figures that follow directly from one window."""

from __future__ import annotations

from mdpipe._metrics.text import show_bytes as show_bytes
from mdpipe._metrics.window import OpWindow, Window

UTILIZATION_THRESHOLD = 0.75
SLOW_GAP = 0.35
LOW_CPU = 0.35
BUSY_POOL = 0.8
FULL_MACHINE = 0.93  # of the cores
CHUNK_BYTES = 16 << 20  # a chunk is not made longer than this for speed
DATA_BOUND_WAIT = 0.05  # the share of its time that the trainer must wait for the verdict to be data


def ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0


def device_utilization(window: Window) -> float:
    return min(1.0, ratio(window.device_size, window.device_capacity))


def output_utilization(op: OpWindow) -> float:
    return min(1.0, ratio(op.occupancy, op.depth))


def input_utilization(op: OpWindow, window: Window) -> float:
    """That of its emptiest input; a source's input counts as full."""
    return min((output_utilization(other) for other in window.ops if other.name in op.inputs), default=1.0)


def worker_cpu(op: OpWindow, window: Window) -> float:
    return ratio(op.cpu_s, window.duration_s * op.workers)


def wait_share(window: Window) -> float:
    return min(1.0, ratio(window.trainer_wait_s, window.duration_s))


def worker_range(op: OpWindow, ceiling: int) -> tuple[int, int]:
    """The pool sizes that the op's nature and its user allow, up to `ceiling`."""
    if op.sequential:
        return 1, 1
    high = ceiling if op.max_workers is None else min(ceiling, op.max_workers)
    return op.min_workers, max(op.min_workers, high)


def pool_chunk_s(workers: int) -> float:
    """The least work in a large pool's chunks, which bounds its tasks a second.

    Where many workers share few cores, caches are cold and a task costs over half a millisecond of CPU.
    """
    return max(min(0.002 * workers, 0.1), 0.0015 * workers)


def op_bytes(op: OpWindow, workers: int, depth: int) -> int:
    """The memory of a pool and its full ring, where each worker has a slot on top of the depth."""
    return op.slot_bytes * (depth + workers) + (0 if op.remote else op.worker_bytes * workers)


def held_bytes(window: Window) -> int:
    return sum(op.ring_bytes + (0 if op.remote else op.worker_bytes * op.workers) for op in window.ops)


def local_workers(window: Window) -> int:
    return sum(op.workers for op in window.ops if not op.remote)
