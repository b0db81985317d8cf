"""Keeping each pool at its size: starting workers through the template, and seeing them go."""

from __future__ import annotations

import errno
import os
import resource
import signal
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, Protocol

from mdpipe._plan.errors import Failure
from mdpipe._runtime import channel, messages
from mdpipe._runtime.channel import Channel
from mdpipe._runtime.messages import RemoteChunk
from mdpipe._runtime.processes import exit_cause
from mdpipe._runtime.supervisor.loop import Loop
from mdpipe._runtime.supervisor.pool import Pool, Worker
from mdpipe._shm import segment

_MAX_FAILED_STARTS = 8
_SPARE_DESCRIPTORS = 12  # for another pipeline, and for reading /proc
_MAX_STARTING = 32  # descriptors in flight count against the limit on open files


class Listener(Protocol):
    def on_worker(self, worker: Worker, message: Any) -> None: ...
    def on_exit(self, worker: Worker, cause: str) -> None: ...
    def on_template_lost(self, failure: Failure | None, loaded: bool | None) -> None: ...
    def fail(self, failure: Failure) -> None: ...
    def warn(self, text: str) -> None: ...
    def relay(self, message: messages.Relayed) -> None: ...
    def on_cluster_size(self, size: messages.ClusterSize) -> None: ...


class WorkerManager:
    def __init__(
        self, loop: Loop, template: Channel, template_pid: int, pools: list[Pool], listener: Listener
    ) -> None:
        self.by_cell: dict[int, Worker] = {}  # all that may still be running
        self.wake: Callable[[], None] = lambda: None
        self._loop = loop
        self._template = template
        self.template_pid = template_pid
        self._pools = pools
        self._listener = listener
        self._shipped = False
        self._starting = 0
        self._loaded = False  # the template has forked since the ops were shipped
        self._killed = False
        self._groups: dict[int, int] = {}  # for each shared process that is alive, its number in Spawn
        self._group_numbers = count(1)
        self._shortfalls: dict[Pool, str] = {}  # told once all starts have been answered
        loop.add(template, self._on_template)

    def ship(self, fd: int) -> None:
        self._loop.post(self._template, messages.Ship(), [fd])
        self._shipped, self._loaded = not self._killed, False
        for pool in self._pools:
            self.replace(pool)

    def let_go(self, held: RemoteChunk) -> None:
        self._loop.post(self._template, held)

    def adopt(self, template: Channel, pid: int) -> None:
        """Go on with another template, after `close`."""
        self._template, self.template_pid, self._killed = template, pid, False
        self._loop.add(template, self._on_template)

    def replace(self, pool: Pool) -> None:
        for worker in list(pool.workers):
            self.dismiss(worker)

    def dismiss(self, worker: Worker) -> None:
        """An idle worker leaves when its channel closes. Any other is killed, and its task is redone."""
        worker.leaving = True
        self._close_group(worker)
        if worker.group or worker not in worker.pool.idle:
            worker.signal(signal.SIGKILL)
        worker.pool.remove(worker)
        self._hang_up(worker)

    def _close_group(self, worker: Worker) -> None:
        """Its process is ending, so no new worker may join it."""
        self._groups = {index: group for index, group in self._groups.items() if group != worker.group}

    def _group_for(self, pool: Pool, number: int) -> int:
        if number or pool.shared_process is None:
            return 0
        return self._groups.setdefault(pool.shared_process, next(self._group_numbers))

    @property
    def live_template_pid(self) -> int | None:
        return None if self._killed else self.template_pid

    def adjust(self) -> None:
        """Every pool gets its first worker before any gets its second."""
        for pool in self._pools:
            for worker in [each for each in pool.idle if each.number >= pool.size]:
                self.dismiss(worker)
        while self._shipped and self._starting < _MAX_STARTING:
            short = [pool for pool in self._pools if pool.free_number() < pool.size]
            if not short or len(self.by_cell) >= segment.CELLS - 1:
                break
            if not self._spawn(min(short, key=lambda pool: len(pool.workers))):
                break
        while self._shortfalls and self._shipped and not self._starting:
            pool, reason = self._shortfalls.popitem()
            self._listener.warn(f"{pool.node.name} stays at {pool.size} workers: {reason}")

    def awaits_template(self) -> bool:
        return self._starting > 0 or any(each.pid and each.channel is None for each in self.by_cell.values())

    def _spawn(self, pool: Pool) -> bool:
        """False if there is no use in trying again now."""
        cell = next(
            cell for cell in range(segment.TRAINER_CELL + 1, segment.CELLS) if cell not in self.by_cell
        )
        number = pool.free_number()
        spawn = messages.Spawn(pool.node.stage, number, cell, pool.size, self._group_for(pool, number))
        try:
            ours, theirs = channel.pair()
            with theirs:
                if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < ours.fileno() + _SPARE_DESCRIPTORS:
                    ours.close()
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                self._loop.post(self._template, spawn, [theirs.fileno()])
        except OSError as error:
            return self._cannot_grow(pool, str(error))
        link = Channel(ours, messages.ALL)
        worker = self.by_cell[cell] = Worker(pool, number, cell, link, time.monotonic(), group=spawn.group)
        pool.workers.append(worker)
        self._starting += 1
        self._loop.add(link, partial(self._on_worker, worker))
        return True

    def _cannot_grow(self, pool: Pool, error: str) -> bool:
        """True if the pool has settled for the workers that it has."""
        advice = "check the limits on processes, open files and memory"
        if not self._shipped:
            return False
        if len(pool.workers) < pool.node.pool.min_workers:
            self._shipped = False
            self._listener.fail(Failure(pool.node.name, f"cannot start a worker: {error}; {advice}"))
            return False
        if pool.size <= len(pool.workers):
            return False
        pool.size = len(pool.workers)
        self._shortfalls[pool] = f"{error}; {advice}"
        return True

    def _hang_up(self, worker: Worker) -> None:
        if worker.channel is not None:
            self._loop.remove(worker.channel)
            worker.channel = None

    def _on_worker(self, worker: Worker, message: Any) -> None:
        self.wake()
        if message is None:
            # Its slots stay its own until the template has seen it exit.
            worker.channel = None
            worker.signal(signal.SIGKILL)
            if worker in worker.pool.idle:
                worker.pool.idle.remove(worker)
        elif type(message) is messages.Ready:
            worker.ready, worker.pool.failed_starts = True, 0
            worker.place, worker.remote_label = message
            worker.pool.idle.insert(0, worker)
            self.adjust()
        else:
            self._listener.on_worker(worker, message)

    def _on_template(self, message: Any) -> None:
        self.wake()
        if message is None or type(message) is messages.LoadFailed:
            self.close(at_once=True)
            loaded = False if message else self._loaded or None
            self._listener.on_template_lost(message and message.failure, loaded)
            return
        if type(message) is messages.ClusterSize:
            self._listener.on_cluster_size(message)
            return
        if type(message) is messages.Log:
            self._listener.warn(message.text)
            return
        if type(message) is messages.Relayed:
            self._listener.relay(message)
            return
        worker = self.by_cell[message.cell]
        pool = worker.pool
        if type(message) is messages.Spawned:
            self._starting -= 1
            self._loaded |= not worker.leaving
            worker.pid = message.pid
            if message.pid is None and not pool.node.remote:
                self._forget(worker)
                self._cannot_grow(pool, message.error)
            elif worker.leaving:
                worker.signal(signal.SIGKILL)
        else:
            self._close_group(worker)
            for cell in (message.cell, *message.others):
                self._on_exit(self.by_cell[cell], message.cause or exit_cause(message.code))
        self.adjust()

    def _on_exit(self, worker: Worker, cause: str) -> None:
        pool = worker.pool
        if worker.channel is not None:
            self._loop.read(worker.channel)  # it may have finished its task first
        self._forget(worker)
        self._listener.on_exit(worker, cause)
        pool.failed_starts += not worker.ready and not worker.leaving
        if pool.failed_starts >= _MAX_FAILED_STARTS + pool.size:
            self._shipped = False
            self._listener.fail(Failure(pool.node.name, f"its workers die as they start: the last {cause}"))

    def _forget(self, worker: Worker) -> None:
        self._hang_up(worker)
        worker.pool.remove(worker)
        del self.by_cell[worker.cell]

    def close(self, at_once: bool) -> None:
        """The template ends its whole process group when its channel closes; `at_once` does not wait."""
        if at_once and not self._killed:  # only once: the number may have passed to another process since
            self._killed = True
            try:
                os.killpg(self.template_pid, signal.SIGKILL)
            except (ProcessLookupError, PermissionError):
                pass
        self._shipped, self._starting, self._groups = False, 0, {}
        self._loop.remove(self._template)
        for worker in list(self.by_cell.values()):
            self._forget(worker)
