"""The trainer's end of one pipeline."""

from __future__ import annotations

import fcntl
import os
import socket
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from itertools import zip_longest
from typing import Any, overload

from mdpipe._metrics import recorders
from mdpipe._plan.errors import Overdue, PipelineError
from mdpipe._plan.plan import Plan
from mdpipe._runtime import children, messages
from mdpipe._runtime.channel import Channel, Closed
from mdpipe._runtime.log import log, log_relayed
from mdpipe._runtime.shipping import packing
from mdpipe._runtime.trainer import forking, inherited, launch
from mdpipe._schedule.resume import Cursor, RunId
from mdpipe._shm import segment
from mdpipe._shm.columns import Dense
from mdpipe._shm.mapping import Lease, Mappings
from mdpipe._shm.row_batch import Extent, RowBatch
from mdpipe._shm.writer import open_row_batch

_LEASE_ROW_BYTES = 64 << 10  # a smaller value is copied: keeping it must not keep a whole slot
_MAX_LEASES = 8  # a trainer that holds more is hoarding, and gets copies
_FINISH_WAIT_S = 10.0


class Connection:
    def __init__(
        self,
        plan: Plan,
        ops: packing.PackedOps | list[Any],
        sizes: messages.Sizes,
        environment: Mapping[str, str],
        said: set[str],
    ) -> None:
        self._plan = plan
        self._environment = environment
        self._said = said
        self._pid = os.getpid()
        self._generation = 0
        self._inbox: deque[Any] = deque()
        self._released: deque[int] = deque()
        self._leases = 0
        self._taken = 0
        self._recording: tuple[recorders.Recorder, ...] = ()
        self._feeds: dict[recorders.Recorder, recorders.Feed] = {}
        self._link: launch.SupervisorLink | None = None
        self._undo = ExitStack()
        try:
            with children.standard_streams_taken(), ExitStack() as passed:
                self._open(ops, sizes, passed)
        except BaseException:
            self._release()
            raise

    def _open(self, ops: packing.PackedOps | list[Any], sizes: messages.Sizes, passed: ExitStack) -> None:
        plan, undo = self._plan, self._undo
        link = self._link = launch.SupervisorLink.acquire(self)
        self._supervisor_pid = link.process.pid
        rings = undo.enter_context(closing(segment.create(plan.settings.portable)))
        undo.callback(segment.drop_cache, rings.fd)
        stacks = undo.enter_context(closing(segment.File("mdpipe-stacks", plan.settings.portable)))
        self._files = rings.fd, stacks.fd
        fcntl.fcntl(stacks.fd, fcntl.F_SETFL, os.O_APPEND)
        to_template, of_template = map(passed.enter_context, launch.private_pair())
        fds = [of_template.fileno(), *self._files]
        if isinstance(ops, packing.PackedOps):
            self.template = children.Child.spawn(
                "mdpipe._runtime.worker.template", fds, fds, environment=self._environment
            )
        else:
            self.template = forking.fork_template(fds, (plan, ops), inherited.locks(ops))
        ours, theirs = launch.private_pair()
        undo.enter_context(ours)
        passed.enter_context(theirs)
        self._channel = Channel(ours, messages.ALL)
        opened = messages.Open(plan, self.template.pid, sizes, isinstance(ops, packing.PackedOps))
        link.open(opened, [theirs.fileno(), to_template.fileno(), *self._files])
        if not isinstance(ops, packing.PackedOps):  # those wait for `ship`
            self._channel.send(messages.Ship(), [stacks.fd])
        self._mappings = Mappings(rings.fd, lambda text: PipelineError(f"The trainer {text}"))
        self._status = segment.open_status(rings.fd, segment.TRAINER_CELL)

    def _release(self) -> None:
        link, self._link = self._link, None
        try:
            self._undo.close()
            if hasattr(self, "template"):
                self.template.end(0)
        finally:
            if link is not None:
                link.release(self)

    def ship(self, packed: packing.PackedOps) -> None:
        self._channel.send(messages.Ship(snapshot_bytes=packed.snapshot_bytes), [packed.fd])

    def fork_again(self, ops: list[Any]) -> None:
        """`ship`, for a template that is a fork of the trainer. The rings and the tuner go on."""
        self.call(messages.Retire())
        self.template.end()
        with children.standard_streams_taken(), ExitStack() as passed:
            to_template, of_template = map(passed.enter_context, launch.private_pair())
            fds = [of_template.fileno(), *self._files]
            self.template = forking.fork_template(fds, (self._plan, ops), inherited.locks(ops))
            self._channel.send(messages.Ship(self.template.pid), [self._files[1], to_template.fileno()])

    def start(self, cursor: Cursor, stop_epoch: int | None) -> None:
        self._generation += 1
        self._channel.send(messages.Start(self._generation, cursor, stop_epoch))

    def supply(self, run: RunId, items: list[Any]) -> None:
        self._channel.send(messages.Supply(self._generation, run, items))

    def _read(self, deadline: float | None = None) -> Any:
        """The next message that is not for the log or the profiler."""
        while True:
            try:
                if deadline is not None and not self._channel.wait(deadline):
                    raise Overdue
                message = self._channel.receive()
            except Closed:
                pid = self._supervisor_pid
                raise PipelineError(
                    f"The pipeline's supervisor (pid {pid}) has died. state_dict() still gives the position"
                ) from None
            if type(message) is messages.Log:
                log(*message)
            elif type(message) is messages.Relayed:
                log_relayed(message.payload, self._said)
            elif type(message) is messages.Measured:
                for feed in self._feeds.values():
                    feed.record(*message)
            else:
                return message

    def _follow_recorders(self) -> None:
        self._recording = wanted = recorders.active
        plan, feeds = self._plan, self._feeds
        if plan.quiet:
            return
        self.call(messages.SetProfiled(bool(wanted)))
        for gone in feeds.keys() - wanted:
            feeds.pop(gone).close()
        captions = dict(zip_longest((node.name for node in plan.stages), plan.captions, fillvalue=""))
        for new in set(wanted) - feeds.keys():
            policy = plan.settings.policy if plan.settings.autotune else None
            feeds[new] = new.attach(captions, policy, plan.settings.from_loader)

    def receive(self, deadline: float | None = None) -> messages.Deliver | messages.Event:
        if recorders.active is not self._recording:
            self._follow_recorders()
        status = self._status
        began = status[segment.WAITING_SINCE_NS] = time.monotonic_ns()
        try:
            while True:
                message: messages.Deliver = self._inbox.popleft() if self._inbox else self._read(deadline)
                if message.generation == self._generation:
                    return message
        finally:
            status[segment.WAITING_SINCE_NS] = 0
            status[segment.WAITED_NS] += time.monotonic_ns() - began

    @overload
    def call(self, request: messages.GetStats | messages.Explain | messages.Finish) -> messages.Report: ...
    @overload
    def call(self, request: messages.Request) -> object: ...
    def call(self, request: messages.Request) -> object:
        if recorders.active is not self._recording:
            self._follow_recorders()
        self._acknowledge()
        self._channel.send(request)
        while type(message := self._read()) not in (messages.Done, messages.Report):
            self._inbox.append(message)
        return message

    def _acknowledge(self) -> None:
        released = [self._released.popleft() for _ in range(len(self._released))]
        self._leases -= len(released)
        self._channel.send(messages.Took(self._taken, released))

    @property
    def is_revoked(self) -> bool:
        """Whether the supervisor has taken back the slots of deliveries that were not acknowledged."""
        return bool(self._status[segment.REVOKED] == self._generation)

    def take(self, delivery: messages.Deliver) -> tuple[tuple[str, ...], int, Iterator[tuple[Any, ...]]]:
        body, start, stop, edits = delivery.piece
        row_batch = open_row_batch(body, self._mappings.readable).select(start, stop, edits)
        self._taken = delivery.number
        self._leases += 1
        lease = Lease(delivery.number, self._released.append)
        rows = self._open_rows(row_batch, lease, self._leases - len(self._released) > _MAX_LEASES)
        del lease  # if all was copied, this very message gives the slots back
        self._acknowledge()
        self._mappings.count_chunk()
        return row_batch.names, row_batch.rows, self._counted(rows)

    def _open_rows(self, row_batch: RowBatch, lease: Lease, hoarding: bool) -> Iterable[tuple[Any, ...]]:
        def leased(extent: Extent) -> Any:
            return self._mappings.leased(extent, lease)

        large = row_batch.nbytes >= _LEASE_ROW_BYTES * row_batch.rows
        if not large and row_batch.is_dense():
            arrays = row_batch.dense_copies()
            return (
                [tuple(arrays)] if row_batch.rows == 1 else zip(*[Dense(array).views() for array in arrays])
            )
        columns = []
        for name in row_batch.names:
            column = row_batch.column(name)
            if large and column.nbytes >= _LEASE_ROW_BYTES * row_batch.rows:
                column = row_batch.column(name, leased)
                columns.append(column.detached() if hoarding else column.views())
            else:
                columns.append(column.copied().views())
        return zip(*columns)

    def _counted(self, rows: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
        status = self._status
        for row in rows:
            status[segment.STEPS] += 1
            yield row

    def finish(self) -> messages.Report:
        if os.getpid() != self._pid:
            raise PipelineError("this pipeline belongs to the parent process")
        self._channel.socket.settimeout(_FINISH_WAIT_S)
        try:
            return self.call(messages.Finish())
        except TimeoutError:
            raise PipelineError("the pipeline's supervisor does not answer") from None

    def hang_up(self) -> None:
        """From another thread: a call that is waiting fails."""
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    def close(self, at_once: bool) -> None:
        if os.getpid() != self._pid:
            return
        while self._feeds:
            self._feeds.popitem()[1].close()
        self._mappings.clear()
        self._inbox.clear()
        self._status.release()  # a traceback may hold it, and it holds a descriptor
        try:
            if not at_once:
                self.template.end()  # before the supervisor, which would kill it while it reaps its workers
        finally:
            self._release()
