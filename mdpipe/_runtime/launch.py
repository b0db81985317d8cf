"""Starting the supervisor and templates from the trainer, without touching the trainer's own set-up."""

from __future__ import annotations

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from mdpipe._runtime import messages
from mdpipe._transport import channel, objects
from mdpipe._transport.channel import Channel

loading = False  # this is a template, and it is importing the modules that its ops come from

ONE_THREAD = {
    **{f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "NUMBA", "RAYON")},
    "VECLIB_MAXIMUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "ARROW_IO_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "TOKENIZERS_PARALLELISM": "false",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}
# It imports nothing until the path is the trainer's: the working folder may hold a `json.py`.
_BOOT = "import sys; sys.path[:] = {paths!a}; del sys.argv[0]; from {module} import main; main(*{arguments})"
_EXIT_WAIT_S = 2.0
_LOCK_WAIT_S = 0.5

# Not a WeakSet: it runs Python code when a member goes, and a Ctrl-C there would be swallowed.
_sockets: list[weakref.ref[socket.socket]] = []
_forking = threading.RLock()


def private_pair() -> tuple[socket.socket, socket.socket]:
    """A fork of the trainer must keep neither end: their closing is how each side sees the other go."""
    with _forking:
        ends = channel.pair()
        _sockets[:] = [*(each for each in _sockets if each()), *map(weakref.ref, ends)]
    return ends


@contextmanager
def standard_streams_taken() -> Iterator[None]:
    """Where the host has closed one, our files must not get its number: a worker's print would go there."""
    with ExitStack() as taken:
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            taken.callback(os.close, fd)
        os.close(fd)
        yield


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # None, a broken pipe, or closed
            stream.flush()


class Child:
    """A process that leads its own session, so that the terminal's Ctrl-C reaches the trainer alone."""

    def __init__(self, pid: int, popen: subprocess.Popen[bytes] | None = None) -> None:
        self.pid = pid
        self._popen = popen
        self._ended = False
        self.code: int | None = None  # once it has exited; minus the signal's number, if one ended it

    @classmethod
    def spawn(
        cls, module: str, arguments: Sequence[int], fds: Sequence[int], own_session: bool = True
    ) -> Child:
        package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        paths = [*(os.path.abspath(path) for path in sys.path if isinstance(path, str)), package]
        boot = _BOOT.format(paths=paths, module=module, arguments=list(arguments))
        popen = subprocess.Popen(
            [sys.executable, "-u", "-c", boot, *map(str, sys.argv or [""])],
            stdin=subprocess.DEVNULL,
            pass_fds=fds,
            env=os.environ | ONE_THREAD,
            start_new_session=own_session,
        )
        return cls(popen.pid, popen)

    def has_exited(self) -> bool:
        if self._popen is not None:
            self.code = self._popen.poll()
        elif self.code is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self.code = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # the host ignores SIGCHLD, or reaps all its children
                self.code = 0
        return self.code is not None

    def end(self, wait_s: float = _EXIT_WAIT_S) -> None:
        """Give it time to leave by itself, then kill it and its group."""
        if self._ended:
            return
        self._ended = True
        for last in (False, True):
            deadline, pause = time.monotonic() + (_EXIT_WAIT_S if last else wait_s), 0.0002
            while not (exited := self.has_exited()) and time.monotonic() < deadline:
                time.sleep(pause := min(2 * pause, 0.01))
            if not last:
                try:
                    os.killpg(self.pid, signal.SIGKILL)
                except (ProcessLookupError, PermissionError):
                    if not exited:  # it has not made its session yet
                        os.kill(self.pid, signal.SIGKILL)


def _fork_with(locks: Iterable[Any]) -> int:
    """Forks while no other thread is inside these locks, if that comes soon, and frees them in the child."""
    locks, deadline = list(locks), time.monotonic() + _LOCK_WAIT_S
    with ExitStack() as held, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # our own warning names the risk
        for lock in locks:
            if lock.acquire(timeout=max(0, deadline - time.monotonic())):
                held.callback(lock.release)
        if pid := os.fork():
            return pid
        held.pop_all()
    for lock in locks:
        lock._at_fork_reinit()
    return 0


def fork_template(fds: Sequence[int], loaded: Any, locks: Iterable[Any]) -> Child:
    """For ops that cannot be pickled. The child inherits the trainer's state, and any other lock as it is."""
    from mdpipe._runtime import template

    for value in list(vars(sys.modules["__main__"]).values()):
        if isinstance(value, type) and value.__module__ == "__main__":
            objects.share_class(value)
    flush_output()
    trainer, channel_fd = os.getpid(), os.dup(fds[0])  # the fork closes the original
    try:
        if pid := _fork_with(locks):
            return Child(pid)
        gc.freeze()  # collecting the trainer's garbage here could free a GPU tensor, which aborts
        os.setsid()
        os.environ.update(ONE_THREAD)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        for name in ("multiprocessing", "multiprocess"):
            if name in sys.modules:  # a daemon may have no children, and this is no longer that daemon
                sys.modules[name].current_process()._config.pop("daemon", None)
        template.main(channel_fd, fds[1], fds[2], loaded)
    finally:
        if os.getpid() != trainer:
            os._exit(1)
        os.close(channel_fd)


class SupervisorLink:
    """The trainer's one supervisor. It lives while any pipeline does.

    Only its users hold it, so it also goes with one that a Ctrl-C kept from calling `release`.
    """

    _current: Callable[[], SupervisorLink | None] = staticmethod(lambda: None)
    _lock = threading.RLock()

    def __init__(self) -> None:
        ours, theirs = private_pair()
        try:
            with theirs:
                fd = theirs.fileno()
                self.process = Child.spawn("mdpipe._runtime.supervisor", [fd, os.getpid()], [fd])
        except BaseException:
            ours.close()  # the process may exist, and the traceback keeps this end open
            raise
        self._control = Channel(ours, messages.ALL)
        self._users: set[weakref.ref[object]] = set()
        self._ended = False

    @classmethod
    def acquire(cls, user: object) -> SupervisorLink:
        with cls._lock:
            if (link := cls._current()) is not None:
                link._users.add(weakref.ref(user))  # first, since a finalizer may release it at any moment
                if not link._ended and not link.process.has_exited():
                    return link
                link._users.discard(weakref.ref(user))
            link = cls()
            link._users.add(weakref.ref(user))
            cls._current = weakref.ref(link)
            return link

    def open(self, message: messages.Open, fds: Sequence[int]) -> None:
        with self._lock:
            self._control.send(message, fds)

    def release(self, user: object) -> None:
        with self._lock:
            self._users -= {each for each in self._users.copy() if each() in (None, user)}
            if self._users:
                return
            self._ended = True
        self._control.close()
        self.process.end(0)  # it has nothing to save


def _after_fork() -> None:
    _forking._at_fork_reinit()  # type: ignore[attr-defined]
    for each in _sockets:
        if (end := each()) is not None:
            end.close()
    SupervisorLink._current, SupervisorLink._lock = staticmethod(lambda: None), threading.RLock()


os.register_at_fork(before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_after_fork)
