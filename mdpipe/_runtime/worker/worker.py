"""A worker process: it does one task at a time, and sleeps in between."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

from mdpipe._kernels import image_cache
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
from mdpipe._seeding.seeder import last_row_drew
from mdpipe._shm import segment
from mdpipe._shm.mapping import Mappings
from mdpipe._shm.row_batch import Extent, RowBatch
from mdpipe._shm.writer import SlotWriter, open_row_batch

_PROBED_TASKS = 16  # the first so many, and then one in so many
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_M_ARENA_MAX = -8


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
    """There is no room for a row batch. Its last row is the one that overfilled it, so the others may fit."""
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


class TaskRunner:
    def __init__(
        self,
        host: Host,
        node: PlanNode,
        receive: Callable[[], Any],
        relay: Relay,
        mappings: Mappings,
        stopwatch: Stopwatch,
    ) -> None:
        self._host = host
        self._node = node
        self._receive = receive
        self._relay = relay
        self._mappings = mappings
        self._stopwatch = stopwatch
        self._tasks = 0

    def serve(self, spawn: messages.Spawn) -> None:
        """Until the supervisor hangs up."""
        failure: Failure | None = None
        try:
            self._host.ops[spawn.stage].start(spawn.worker, spawn.pool_size)
        except BaseException as error:
            failure = describe(self._node.name, error)
        self._relay.send(messages.Ready())
        try:
            while True:
                spec = self._receive()
                result = self._do(spec) if failure is None else TaskResult([], 0, failure=failure)
                flush_output()  # it may be killed as soon as it has answered
                self._relay.send(result)
                self._mappings.count_chunk()
        except Closed:
            return

    def _ask(self, size: int) -> Extent:
        began = self._stopwatch.read()
        self._relay.send(messages.NeedSlot(size))
        granted: messages.Granted = self._receive()
        self._stopwatch.leave_out(began)
        if granted.extent is None:
            raise Fatal(granted.refusal)
        return granted.extent

    def _do(self, spec: TaskSpec) -> TaskResult:
        self._stopwatch.start()
        view = self._mappings.readable
        writer = SlotWriter(self._mappings.writable, spec.slot, self._ask)
        task = TaskContext(self._host, self._node, spec, writer.allocate)
        images = image_cache.running.cache = image_cache.ImageCache(self._mappings.fd, spec.cache)
        perform(task, lambda body: open_row_batch(body, view))
        chunks = []
        for row_batch in task.row_batches:
            try:
                chunks.append(writer.publish(row_batch))
            except (Fatal, OSError, MemoryError) as error:
                return _refused(task, writer, chunks, row_batch, error)
        result = task.result(chunks, *self._stopwatch.stop(), writer.written_bytes)
        if self._node.stage in self._host.plan.cacheable:
            nbytes = sum(column.nbytes for each in task.row_batches for column in each.columns())
            result = result._replace(varies=self._varies(task), value_bytes=nbytes)
        return result._replace(decoding=totals) if (totals := images.totals()) else result

    def _varies(self, task: TaskContext) -> bool:
        """Only for advice, so a sample of rows will do. `cache()` itself watches every one."""
        self._tasks += 1
        if task.epoch.drew or task.epoch.was_read:
            return True
        if task.caller is not None and task.spec.concurrency > 1:
            return task.caller.totals().cannot_overlap
        return (self._tasks <= _PROBED_TASKS or not self._tasks % _PROBED_TASKS) and last_row_drew()


def _refuse_breakpoint(*_: Any, **__: Any) -> None:
    raise Fatal(
        "breakpoint() cannot stop in a worker, which has no terminal; config.set_debug_mode(True) runs "
        "every op in the training process, where it can"
    )


def prepare_process() -> None:
    # A worker has a ring's worth of slack and the trainer none, so it must not preempt that as it wakes.
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # A debugger that the user chose, such as a remote one, needs no terminal.
    chosen = os.environ.get("PYTHONBREAKPOINT", "") not in ("", "pdb.set_trace", "ipdb.set_trace")
    if not chosen and sys.breakpointhook is sys.__breakpointhook__:
        sys.breakpointhook = _refuse_breakpoint


def open_channel(fd: int) -> Channel:
    channel = Channel(socket.socket(fileno=fd), messages.ALL)
    channel.socket.settimeout(None)  # whatever the trainer's default is
    os.register_at_fork(after_in_child=channel.socket.close)  # user code may start processes
    return channel


def main(
    plan: Plan, ops: Sequence[Op], spawn: messages.Spawn, fd: int, segment_fd: int, relay: Relay
) -> None:
    prepare_process()
    if plan.stages[spawn.stage].buffer is not None and hasattr(segment.libc, "mallopt"):
        segment.libc.mallopt(
            _M_ARENA_MAX, 1
        )  # or each reading thread's heap keeps the rows that it once held
    channel = open_channel(fd)
    relay.attach(channel)
    host = Host(plan, ops, segment.open_status(segment_fd, spawn.cell))
    TaskRunner(
        host, plan.stages[spawn.stage], channel.receive, relay, Mappings(segment_fd, Fatal), Stopwatch()
    ).serve(spawn)
