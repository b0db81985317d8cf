"""A worker process: it does one task at a time, and sleeps in between."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any

from mdpipe._ops.context import Host, TaskContext, describe, perform
from mdpipe._ops.op import Op
from mdpipe._plan.errors import Failure, Fatal
from mdpipe._plan.plan import Plan, PlanNode
from mdpipe._runtime import messages
from mdpipe._runtime.channel import Channel, Closed
from mdpipe._runtime.children import flush_output
from mdpipe._runtime.stopwatch import Stopwatch
from mdpipe._runtime.worker.relay import Relay
from mdpipe._schedule.task import TaskResult, TaskSpec
from mdpipe._shm import segment
from mdpipe._shm.mapping import Mappings
from mdpipe._shm.row_batch import Extent, RowBatch
from mdpipe._shm.writer import SlotWriter, open_row_batch

NICENESS = 5  # on Linux, a third of the weight of the trainer and the supervisor
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15


def die_with(parent: int, name: str) -> None:
    """Even inside a long native call. The template has one thread, so this fires only when it dies."""
    if sys.platform == "linux":
        segment.libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        segment.libc.prctl(_PR_SET_NAME, name.encode()[:15])
    if os.getppid() != parent:
        os._exit(1)


def _refused(
    task: TaskContext, writer: SlotWriter, chunks: list[Any], row_batch: RowBatch, error: Exception
) -> TaskResult:
    """There is no room for a block. A job ends with the row that fills it, so the rest may well fit."""
    blamed = row_batch.rows - 1
    if blamed:
        try:
            chunks.append(writer.publish(row_batch.slice(0, blamed)))
        except (Fatal, OSError, MemoryError):
            blamed = 0
    failure = task.describe(error, row_batch.keys()[blamed].tolist())
    if not task.node.traits.one_to_one:  # its journal entries describe whole chunks only
        chunks = []
    return TaskResult(chunks, sum(chunk[0] for chunk in chunks), failure=failure)


class _TaskRunner:
    def __init__(self, host: Host, node: PlanNode, channel: Channel, relay: Relay, segment_fd: int) -> None:
        self._host = host
        self._node = node
        self._channel = channel
        self._relay = relay
        self._mappings = Mappings(segment_fd)
        self._stopwatch = Stopwatch()

    def _ask(self, size: int) -> Extent:
        began = self._stopwatch.read()
        self._relay.send(messages.NeedSlot(size))
        granted: messages.Granted = self._channel.receive()
        self._stopwatch.leave_out(began)
        if granted.extent is None:
            raise Fatal(granted.refusal)
        return granted.extent

    def do(self, spec: TaskSpec) -> TaskResult:
        self._stopwatch.start()
        view = self._mappings.readable
        writer = SlotWriter(self._mappings.writable, spec.slot, self._ask)
        task = TaskContext(self._host, self._node, spec, writer.allocate)
        perform(task, lambda body: open_row_batch(body, view))
        chunks = []
        for row_batch in task.row_batches:
            try:
                chunks.append(writer.publish(row_batch))
            except (Fatal, OSError, MemoryError) as error:
                return _refused(task, writer, chunks, row_batch, error)
        return task.result(chunks, *self._stopwatch.stop(), writer.written_bytes)


def main(
    plan: Plan, ops: Sequence[Op], spawn: messages.Spawn, fd: int, segment_fd: int, relay: Relay
) -> None:
    # A worker has a ring's worth of slack and the trainer none, so a burst of work must not take its core.
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        os.nice(NICENESS)
    node = plan.stages[spawn.stage]
    channel = Channel(socket.socket(fileno=fd), messages.ALL)
    channel.socket.settimeout(None)  # whatever the trainer's default is
    relay.attach(channel)
    os.register_at_fork(after_in_child=channel.socket.close)  # user code may start processes
    worker = _TaskRunner(
        Host(plan, ops, segment.open_status(segment_fd, spawn.cell)), node, channel, relay, segment_fd
    )
    failure: Failure | None = None
    try:
        ops[spawn.stage].start(spawn.worker, spawn.pool_size)
    except BaseException as error:
        failure = describe(node.name, error)
    relay.send(messages.Ready())
    try:
        while True:
            spec: Any = channel.receive()
            result = worker.do(spec) if failure is None else TaskResult([], 0, failure=failure)
            flush_output()  # it may be killed as soon as it has answered
            relay.send(result)
    except Closed:
        return
