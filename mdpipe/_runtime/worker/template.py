"""The template process: it loads a pipeline's ops, never runs them, and forks the workers.

It leads a process group of its own. When its channel closes it ends the whole group, so nothing that a
worker started is left either.
"""

from __future__ import annotations

import faulthandler
import fcntl
import gc
import os
import signal
import socket
import stat
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from mdpipe._ops.context import describe
from mdpipe._ops.op import Op
from mdpipe._plan.plan import Plan
from mdpipe._runtime import channel, messages, processes
from mdpipe._runtime.channel import Channel, Closed
from mdpipe._runtime.children import flush_output
from mdpipe._runtime.cluster import ClusterLink
from mdpipe._runtime.processes import STACK_SIGNAL, allow_all_descriptors, keep_heap_warm, use_one_thread
from mdpipe._runtime.shipping import switches
from mdpipe._runtime.shipping.loading import Package
from mdpipe._runtime.shipping.restoring import Restorer
from mdpipe._runtime.worker import worker
from mdpipe._runtime.worker.relay import Relay
from mdpipe._runtime.worker.shared import SharedProcess


def _reopen_files(ours: Sequence[int]) -> None:
    """A forked file shares its position with every other copy, so their reads would get mixed up."""
    folder = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
    for fd in set(map(int, os.listdir(folder))) - {0, 1, 2, *ours}:
        try:
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if not stat.S_ISREG(os.fstat(fd).st_mode) or flags & (os.O_WRONLY | os.O_APPEND):
                continue
            path = f"{folder}/{fd}".encode()
            if sys.platform == "darwin":
                path = fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
            position, own = os.lseek(fd, 0, os.SEEK_CUR), os.open(path, flags & os.O_RDWR)
        except OSError:
            continue
        os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, fd, inheritable=os.get_inheritable(fd))
        os.close(own)


def _next_descriptors(fd: int) -> list[int]:
    """The numbers that the next files will get. Raises unless there is room to start a worker."""
    numbers: list[int] = []
    with ExitStack() as opened:
        for _ in range(8):
            numbers.append(os.dup(fd))
            opened.callback(os.close, numbers[-1])
    return numbers


@dataclass
class _Group:
    """A shared process."""

    control: Channel
    cells: list[int]  # of its workers; the first one names the process


class _Template:
    def __init__(self, fd: int, segment_fd: int, stack_fd: int, loaded: tuple[Plan, list[Op]] | None) -> None:
        import multiprocess  # only here: it lets dill extend the standard pickler

        self._fork = multiprocess.get_context("fork")
        self._channel = Channel(socket.socket(fileno=fd), messages.ALL, carries_fds=True)
        self._channel.socket.settimeout(None)  # whatever the trainer's default is
        self._relay = Relay(self._channel)
        self._restorer = Restorer(self._relay.warn)
        self._files = segment_fd, stack_fd
        self._inherited = loaded
        self._loaded = loaded
        self._children: dict[int, Any] = {}
        self._groups: dict[int, _Group] = {}
        self._link: ClusterLink | None = None
        self._remote: set[int] = set()  # stages
        self._pid = os.getpid()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        # Loading may start processes too. One that kept the channel would hide this process's death.
        os.register_at_fork(after_in_child=self._channel.socket.close)

    def serve(self) -> None:
        from multiprocess.connection import wait

        # A sentinel pipe stays open while a worker's own children live, so exits are found by signal.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        while True:
            if self._woken in wait([self._channel.socket, self._woken, *self._link_sockets()]):
                self._woken.recv(4096)
            if self._link is not None:
                self._link.relay(self._relay.send)  # if it has died, the trainer replaces both
            pending = self._channel.poll()
            while pending:
                self._handle(pending.popleft())
            for cell, child in list(self._children.items()):
                if child.exitcode is not None:
                    self._relay.send(messages.Exited(cell, child.exitcode, others=self._end_group(cell)))
                    self._children.pop(cell).close()

    def _end_group(self, cell: int) -> tuple[int, ...]:
        """The cells of the other workers in a process that has exited."""
        for number, group in self._groups.items():
            if group.cells[0] == cell:
                self._groups.pop(number).control.close()
                return tuple(group.cells[1:])
        return ()

    def _link_sockets(self) -> list[socket.socket]:
        return [] if self._link is None else [self._link.socket]

    def _handle(self, message: messages.Ship | messages.Spawn | messages.RemoteChunk) -> None:
        if isinstance(message, messages.RemoteChunk):
            assert self._link is not None
            self._link.send(message, ())
            return
        fd = self._channel.fds.popleft()
        if isinstance(message, messages.Ship):
            self._load(fd)
        elif self._link is not None and message.stage in self._remote:
            self._link.send(message, [fd])
        elif self._loaded is not None:
            self._spawn(message, fd)
        os.close(fd)

    def _load(self, fd: int) -> None:
        self._loaded = None
        processes.loading = True
        try:
            import pyarrow  # noqa: F401

            if self._inherited is None:
                package = Package.mapped(fd)
                snapshot = package.snapshot()
                assert snapshot is not None
                self._relay.follow(snapshot.log_handlers)
                self._relay.is_muted = self._restorer.is_importing  # the trainer has logged those lines
                self._restorer.restore(snapshot)
                loaded = package.ops()
                self._relay.is_muted = lambda: False
            else:
                loaded, snapshot = self._inherited, None
                self._relay.follow(switches.handler_keys())
            plan, ops = loaded
            if plan.cluster is not None:
                link = self._link = self._link or plan.cluster.connect(self._files[0])
                self._remote = {node.stage for node in plan.stages if node.remote}
                link.ship(plan, ops, snapshot)
            for op in ops:
                op.prepare()
            use_one_thread()
            if (
                snapshot is not None
                and "torch.cuda" in sys.modules
                and sys.modules["torch.cuda"].is_initialized()
            ):
                self._relay.warn(
                    "Workers cannot use CUDA: importing the pipeline's modules has started it, and workers "
                    "are forked after that. If they need it, move that call into worker_init"
                )
            self._loaded = loaded
        except BaseException as error:
            self._relay.send(messages.LoadFailed(describe("Loading the pipeline", error)))
        processes.loading = False
        gc.freeze()  # so that collections in the workers do not copy these pages

    def _spawn(self, spawn: messages.Spawn, fd: int) -> None:
        try:
            if not spawn.group:
                self._fork_child(spawn, fd)
            elif spawn.group not in self._groups:
                self._start_group(spawn, fd)
        except OSError as error:
            self._relay.send(messages.Spawned(spawn.cell, None, str(error)))
            return
        cell = spawn.cell
        if (group := self._groups.get(spawn.group)) is not None:
            group.cells.append(cell)
            group.control.send(spawn, [fd])
            cell = group.cells[0]
        self._relay.send(messages.Spawned(spawn.cell, self._children[cell].pid))

    def _start_group(self, spawn: messages.Spawn, fd: int) -> None:
        ours, theirs = channel.pair()
        self._groups[spawn.group] = _Group(Channel(ours, messages.ALL), [])
        with theirs:
            try:
                self._fork_child(spawn, fd, theirs)
            except OSError:
                self._groups.pop(spawn.group).control.close()
                raise

    def _fork_child(self, spawn: messages.Spawn, fd: int, control: socket.socket | None = None) -> None:
        child = self._fork.Process(target=self._become_worker, args=(spawn, fd, control))
        pipes: list[int] = []
        try:
            pipes = _next_descriptors(fd)[:4]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # a user's module may start a thread
                child.start()
        except OSError:
            for leaked in pipes:  # `start` opens two pipes, and leaves them open if the fork fails
                with suppress(OSError):
                    os.close(leaked)
            raise
        self._children[spawn.cell] = child

    def _become_worker(self, spawn: messages.Spawn, fd: int, control: socket.socket | None) -> NoReturn:
        assert self._loaded is not None
        plan, ops = self._loaded
        worker.die_with(self._pid, "mdpipe shared" if spawn.group else plan.stages[spawn.stage].name)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        warnings.filters.pop(0)  # type: ignore[attr-defined]
        self._channel.close()
        for each in (self._woken, self._waker, *self._link_sockets()):
            each.close()
        for group in self._groups.values():
            group.control.close()
        _reopen_files(self._files)
        if control is None:
            worker.main(plan, ops, spawn, fd, self._files[0], self._relay)
        else:
            os.close(fd)  # it comes again, as those of the later workers do
            with suppress(Closed):
                shared = SharedProcess(plan, ops, self._files[0], self._relay)
                shared.serve(Channel(control, messages.ALL, carries_fds=True))
        flush_output()
        os._exit(0)  # without waiting for threads or processes that user code started

    def end_workers(self) -> None:
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            child.join()


def main(fd: int, segment_fd: int, stack_fd: int, loaded: tuple[Plan, list[Op]] | None = None) -> NoReturn:
    """`loaded` is given when this process was forked from the trainer."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the trainer's thread may have blocked SIGCHLD
    faulthandler.register(STACK_SIGNAL, stack_fd, all_threads=False)  # workers inherit both
    faulthandler.enable(stack_fd, all_threads=False)
    allow_all_descriptors()
    for each in (fd, segment_fd, stack_fd):
        os.set_inheritable(each, False)
    keep_heap_warm(16 << 20, 32 << 20)
    try:
        _reopen_files((segment_fd, stack_fd))
        template = _Template(fd, segment_fd, stack_fd, loaded)
        try:
            template.serve()
        except Closed:
            template.end_workers()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os.killpg(0, signal.SIGKILL)
        os._exit(1)
