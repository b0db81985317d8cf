"""One op's workers, as the supervisor sees them."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from dataclasses import dataclass, field

from mdpipe._runtime.channel import Channel
from mdpipe._runtime.supervisor.chunking import Chunker
from mdpipe._runtime.supervisor.ledger import Extent, Ring
from mdpipe._runtime.supervisor.passes import Passes
from mdpipe._schedule.stage import Stage, Task
from mdpipe._schedule.task import TaskResult


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


@dataclass(eq=False)
class Worker:
    pool: Pool
    number: int  # stable: a replacement takes the lowest one free
    cell: int  # in the status table; its own until the process has exited
    channel: Channel | None  # None once it is closed
    since: float  # the start of its task, of its row as far as is known, or of its life
    pid: int | None = None
    ready: bool = False
    leaving: bool = False  # retired or killed by us: its exit is no fault
    task: Task | None = None
    slots: list[Extent] = field(default_factory=list)  # given for the task
    needs_bytes: int = 0  # it waits for a slot of this size
    chunks: int = 0
    seen_key: int = 0
    warnings: int = 0
    timed_out: bool = False
    place: tuple[str, int] | None = None  # a remote worker has this, once it is ready, and never a pid
    remote_label: str = ""
    group: int = 0  # as in Spawn
    memory_bytes: int = 0

    def signal(self, number: int) -> None:
        if self.pid is not None:
            send_signal(self.pid, number)
        elif self.pool.node.remote and self.channel is not None and number == signal.SIGKILL:
            with contextlib.suppress(OSError):  # the cluster ends a worker that is cut off
                self.channel.socket.shutdown(socket.SHUT_RDWR)

    @property
    def label(self) -> str:
        return (self.remote_label or "a remote worker") if self.pool.node.remote else f"pid {self.pid}"


@dataclass
class Counters:
    """Totals since the pipeline started."""

    rows: int = 0
    chunks: int = 0
    busy_s: float = 0.0
    cpu_s: float = 0.0
    cold_chunks: int = 0
    cold_rows: int = 0
    cold_busy_s: float = 0.0
    cold_cpu_s: float = 0.0
    run_delay_s: float | None = None
    output_bytes: int = 0
    calls: int = 0
    in_flight_s: float = 0.0
    retries: int = 0
    decoded: int = 0
    decode_s: float = 0.0
    decoded_bytes: int = 0
    cache_hits: int = 0
    hit_s: float = 0.0
    varying_chunks: int = 0
    result_bytes: int = 0
    ready_s: float = 0.0  # the ring's occupancy, integrated over time

    def count(self, result: TaskResult, rows: int, cold: bool) -> None:
        self.varying_chunks += result.varies
        self.result_bytes += result.value_bytes
        self.rows += rows
        self.chunks += 1
        self.busy_s += result.busy_s
        self.cpu_s += result.cpu_s
        self.output_bytes += result.written_bytes
        if result.delay_s is not None:
            self.run_delay_s = (self.run_delay_s or 0.0) + result.delay_s
        if result.calls is not None:
            self.calls += result.calls.calls
            self.in_flight_s += result.calls.in_flight_s
            self.retries += result.calls.retries
        if (images := result.decoding) is not None:
            self.decoded += images.decoded
            self.decode_s += images.decode_s
            self.decoded_bytes += images.decoded_bytes
            self.cache_hits += images.hits
            self.hit_s += images.hit_s
        if cold:
            self.cold_chunks += 1
            self.cold_rows += rows
            self.cold_busy_s += result.busy_s
            self.cold_cpu_s += result.cpu_s


class Pool:
    def __init__(self, stage: Stage, ring: Ring, passes: Passes) -> None:
        self.stage = stage
        self.node = stage.node
        self.ring = ring
        self.passes = passes
        self.size = stage.node.pool.workers or 1  # what it should be
        self.workers: list[Worker] = []  # those that are starting, idle or busy
        self.idle: list[Worker] = []  # the warmest last
        self.chunker = Chunker(stage)
        self.counters = Counters()
        self.function_s = [0.0] * len(stage.node.functions)  # since the last window
        self.memory_bytes = 0  # of all its workers, beside the ring
        self.worker_bytes = 0  # of the largest, at a recent peak; 0 until it has done a task
        self.shared_process: int | None = None  # which one its first worker is in; see `crowding.py`
        self.restarts = 0
        self.cannot_overlap = False  # its function draws from generators that its rows would share
        self.failed_starts = 0  # in a row
        # A worker that keeps state takes it along when it dies, so the whole pipeline must rewind. That
        # drops its task, and what is known of deadly rows is kept here instead.
        self.rewinds = stage.node.traits.holds_rows or stage.node.traits.stateful
        self.death_counts: dict[int, int] = {}

    def free_number(self) -> int:
        taken = {worker.number for worker in self.workers}
        return next(number for number in range(len(taken) + 1) if number not in taken)

    def remove(self, worker: Worker) -> None:
        if worker in self.workers:
            self.workers.remove(worker)
            self.stage.disown(worker.number)
        if worker in self.idle:
            self.idle.remove(worker)
