"""The local back end: pools of processes on this machine, and the trainer's end of their rings."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from logging import WARNING
from typing import Any

from mdpipe._metrics.stats import OpStats, Stats
from mdpipe._plan.errors import Failure, PipelineError
from mdpipe._plan.plan import Plan
from mdpipe._runtime import messages, processes
from mdpipe._runtime.log import log
from mdpipe._runtime.messages import Lost, Sizes
from mdpipe._runtime.processes import exit_cause
from mdpipe._runtime.shipping import packing
from mdpipe._runtime.shipping.state import Snapshot
from mdpipe._runtime.trainer import inherited, snapshot
from mdpipe._runtime.trainer.backend import Backend, OnNotices, Rows
from mdpipe._runtime.trainer.connection import Connection
from mdpipe._schedule.op_run import End
from mdpipe._schedule.resume import Cursor, RunId
from mdpipe._shm.mapping import address_space_advice


@contextmanager
def _limits_named() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "check the limits on processes, open files and memory"
        raise PipelineError(f"The pipeline cannot start: {error}; {advice}") from error


class LocalBackend(Backend):
    """Outlives its connection, which is made again when the template dies or a call is interrupted."""

    def __init__(
        self, plan: Plan, ops: Sequence[Any], sizes: Sizes, finished: Callable[[messages.Tuned], None] | None
    ) -> None:
        if processes.loading:
            raise RuntimeError("a module that a pipeline's functions come from starts a pipeline on import")
        self._plan = plan
        self._sizes: Sizes = {
            node.name: (node.pool.workers or 1, node.pool.depth or 1, None) for node in plan.stages
        } | sizes
        self._finished = finished
        self._connection: Connection | None = None
        self._forks = plan.settings.start_method == "fork"
        self._packed: packing.PackedOps | None = None
        self._snapshot: Snapshot | None = None  # what the workers see, through any recovery
        self._checksum: list[tuple[int, int] | None] = []
        self._has_run = False
        self._said: set[str] = set()
        self._stats = Stats(
            tuple(OpStats(name, workers, depth) for name, (workers, depth, _) in self._sizes.items())
        )
        self._explanation = "The pipeline has not run."
        self._ops = list(ops)
        self._pack()
        self._connect()  # workers start now, and read nothing until `start`

    def refresh(self) -> bool:
        before, self._checksum = self._checksum, [packing.checksum(self._ops)]
        if not before:
            self._snapshot = self._snapshot or snapshot.take()
            return False
        now = snapshot.take()
        if (
            self._snapshot
            and before == self._checksum != [None]
            and snapshot.same_settings(self._snapshot, now)
        ):
            return False
        self._ship(now)
        return True

    def reship(self, ops: Sequence[Any]) -> None:
        self._ops = list(ops)
        self._ship(None if self._forks else snapshot.take())

    def _ship(self, state: Snapshot | None) -> None:
        if self._snapshot and state and not snapshot.same_code(self._snapshot, state):
            self.interrupt()  # the template has the old module
        self._snapshot, self._has_run = state, False
        self._pack()
        if self._packed is not None:
            with _limits_named():
                self._packed.add_snapshot(state)
        if self._connection is not None and self._packed is not None:
            self._connection.ship(self._packed)
        elif self._connection is not None:
            self._connection.fork_again(self._ops)

    def _pack(self) -> None:
        if self._forks:
            self._refuse_connections()
            return
        try:
            with _limits_named():
                self._packed = packing.pack(self._plan, self._ops)
        except packing.CannotShip as error:
            self._fall_back(f"it cannot be pickled ({error})")

    def _refuse_connections(self) -> None:
        for node, op in zip(self._plan.stages, self._ops):
            if (value := inherited.connection_of(op)) is not None:
                cause = (
                    f"it holds an open connection, {value!r}, on which workers would get each other's "
                    "replies; open it in worker_init, or on first use"
                )
                if not op.tolerates_connections:
                    raise Failure(node.name, cause).error()
                if self._connection is None:
                    log(WARNING, f"{node.name} may fail: {cause}")
                    return

    def _fall_back(self, reason: str) -> None:
        self._refuse_connections()
        log(
            WARNING,
            f"This pipeline's workers are forked from the training process, because {reason}. A lock that "
            "another thread holds now stays locked in them. To avoid that, make the object in worker_init",
        )
        self._forks, self._packed = True, None

    def _connect(self) -> Connection:
        if self._connection is None:
            with _limits_named():
                environment = self._snapshot.environment if self._snapshot else os.environ
                self._connection = Connection(
                    self._plan, self._packed or self._ops, self._sizes, environment, self._said
                )
                try:
                    self._ship_first(self._connection)
                except BaseException:
                    self.interrupt()
                    raise
        return self._connection

    def _ship_first(self, connection: Connection) -> None:
        if self._packed is not None:
            if self._snapshot is None:  # only now, so that the template starts meanwhile
                self._snapshot = snapshot.take()
                self._packed.add_snapshot(self._snapshot)
            connection.ship(self._packed)

    def start(self, cursor: Cursor, stop_epoch: int | None) -> None:
        self._connect().start(cursor, stop_epoch)

    @property
    def _open(self) -> Connection:
        assert self._connection is not None
        return self._connection

    def receive(self, on_notices: OnNotices) -> Rows | End | Failure | Lost:
        while True:
            message = self._open.receive(self.deadline)
            if message.notices:
                on_notices(message.notices)
            if isinstance(message, messages.Deliver):
                self._has_run = True
                return self._take(message)
            if message.content is not None:
                content: End | Failure | Lost = message.content
                return content

    def _take(self, delivery: messages.Deliver) -> Rows | Lost:
        """Rows count only if they were not revoked by the time that they were acknowledged."""
        connection = self._open
        try:
            rows = None if connection.is_revoked else Rows(*connection.take(delivery))
        except Exception as error:
            if connection.is_revoked:
                return messages.GAVE_WAY
            if isinstance(error, MemoryError):
                raise PipelineError(f"The trainer cannot copy a batch; {address_space_advice()}") from error
            raise
        return messages.GAVE_WAY if rows is None or connection.is_revoked else rows

    def supply(self, run: RunId, items: list[Any]) -> None:
        self._open.supply(run, items)

    def end_epoch(self, epoch: int) -> None:
        self._open.call(messages.EndEpoch(epoch))

    def resize(self, name: str, workers: int | None, depth: int | None, concurrency: int | None) -> None:
        old_workers, old_depth, old_concurrency = self._sizes[name]
        self._sizes[name] = workers or old_workers, depth or old_depth, concurrency or old_concurrency
        if self._connection is not None:
            self._connection.call(messages.ResizePool(name, workers, depth, concurrency))

    def stats(self) -> Stats:
        if self._connection is not None:
            self._stats = self._connection.call(messages.GetStats()).stats
        return self._stats

    def explain(self) -> str:
        if self._connection is not None:
            self._explanation = self._connection.call(messages.Explain()).explanation
        return self._explanation

    def recover(self, lost: Lost) -> None:
        if not lost.template:
            return
        self._sizes = lost.sizes or self._sizes
        template, failure = self._open.template, lost.failure
        self.interrupt()
        if lost.gave_way:
            return
        if lost.loaded is None:
            failure = Failure("Loading the pipeline", f"the process {exit_cause(template.code or 0)}")
        if lost.loaded or (lost.loaded is None and template.code == -signal.SIGKILL):
            text = "The process that starts the workers has died; it is replaced, and their work redone"
            forked = ". It is forked from the training process again, so workers see that as it is now"
            log(WARNING, text + forked * self._forks)
        elif self._forks or (self._has_run and self._trainer_has_changed()):
            raise failure.error()
        else:
            self._fall_back(f"a new process cannot load it ({failure.cause})")

    def _trainer_has_changed(self) -> bool:
        """If so, a fork of it would not go on with the same rows."""
        return self._snapshot is None or not snapshot.same_settings(self._snapshot, snapshot.take())

    def interrupt(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close(at_once=True)

    def wake(self) -> None:
        if (connection := self._connection) is not None:
            connection.hang_up()

    def close(self) -> None:
        connection, self._connection, self._packed = self._connection, None, None
        self._snapshot = None
        if connection is None:
            return
        result = None
        try:
            self._stats, self._explanation, result = connection.finish()
        except PipelineError:
            pass  # the supervisor is dead, and there is nothing to ask it
        finally:
            connection.close(at_once=result is None)
            ops = tuple(replace(op, pids=(), actors=(), shared_bytes=0) for op in self._stats.ops)
            self._stats = replace(self._stats, ops=ops, shared_bytes=0, cache_bytes=0)
        if result is not None and self._finished is not None:
            self._finished(result)
