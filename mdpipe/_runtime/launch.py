"""Starting the supervisor and templates from the trainer, without touching the trainer's own set-up."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Sequence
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
_BOOT = (
    "import sys, json; sys.path[:], sys.argv[:], a = json.loads(sys.argv[1]); from {} import main; main(*a)"
)
_EXIT_WAIT_S = 2.0

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def private_pair() -> tuple[socket.socket, socket.socket]:
    """A fork of the trainer must not keep the first end: its closing tells our processes to end."""
    ours, theirs = channel.pair()
    _sockets.add(ours)
    return ours, theirs


class Child:
    """A process that leads its own session, so that the terminal's Ctrl-C reaches the trainer alone."""

    def __init__(self, pid: int, popen: subprocess.Popen[bytes] | None = None) -> None:
        self.pid = pid
        self._popen = popen
        self._ended = False

    @classmethod
    def spawn(
        cls, module: str, arguments: Sequence[int], fds: Sequence[int], own_session: bool = True
    ) -> Child:
        package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        paths = [*(os.path.abspath(path) for path in sys.path if isinstance(path, str)), package]
        boot = json.dumps([paths, sys.argv, list(arguments)], default=str)
        popen = subprocess.Popen(
            [sys.executable, "-u", "-c", _BOOT.format(module), boot],
            stdin=subprocess.DEVNULL,
            pass_fds=fds,
            env=os.environ | ONE_THREAD,
            start_new_session=own_session,
        )
        return cls(popen.pid, popen)

    def has_exited(self) -> bool:
        if self._popen is not None:
            return self._popen.poll() is not None
        try:
            return os.waitpid(self.pid, os.WNOHANG)[0] != 0
        except ChildProcessError:
            return True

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


def fork_template(fds: Sequence[int], loaded: Any) -> Child:
    """For ops that cannot be pickled. The child inherits the trainer's state, locks included."""
    from mdpipe._runtime import template

    for value in list(vars(sys.modules["__main__"]).values()):
        if isinstance(value, type) and value.__module__ == "__main__":
            objects.share_class(value)
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            stream.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # our own warning names the risk
        pid = os.fork()
    if pid:
        return Child(pid)
    try:
        os.setsid()
        os.environ.update(ONE_THREAD)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        for name in ("multiprocessing", "multiprocess"):
            if name in sys.modules:  # a daemon may have no children, and this is no longer that daemon
                sys.modules[name].current_process()._config.pop("daemon", None)
        template.main(fds[0], fds[1], fds[2], loaded)
    finally:
        os._exit(1)


class SupervisorLink:
    """The trainer's one supervisor. It lives while any pipeline does."""

    _current: SupervisorLink | None = None
    _lock = threading.RLock()

    def __init__(self) -> None:
        ours, theirs = private_pair()
        with theirs:
            fd = theirs.fileno()
            self.process = Child.spawn("mdpipe._runtime.supervisor", [fd, os.getpid()], [fd])
        self._control = Channel(ours, messages.ALL)
        self._users = 0

    @classmethod
    def acquire(cls) -> SupervisorLink:
        with cls._lock:
            link = cls._current
            if link is not None:
                link._users += 1  # first, since a finalizer may release it at any moment
                if link is cls._current and not link.process.has_exited():
                    return link
                link._users -= 1
            link = cls()
            link._users, cls._current = 1, link
            return link

    def open(self, message: messages.Open, fds: Sequence[int]) -> None:
        with self._lock:
            self._control.send(message, fds)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
            if SupervisorLink._current is self:
                SupervisorLink._current = None
        self._control.close()
        self.process.end()


def _after_fork() -> None:
    for each in list(_sockets):
        each.close()
    SupervisorLink._current, SupervisorLink._lock = None, threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
