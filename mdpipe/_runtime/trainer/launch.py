"""Starting the supervisor from the trainer, without touching the trainer's own set-up."""

from __future__ import annotations

import os
import socket
import threading
import weakref
from collections.abc import Callable, Sequence

from mdpipe._runtime import channel, messages
from mdpipe._runtime.channel import Channel
from mdpipe._runtime.children import Child

# Not a WeakSet: it runs Python code when a member goes, and a Ctrl-C there would be swallowed.
_sockets: list[weakref.ref[socket.socket]] = []
_forking = threading.RLock()


def private_pair() -> tuple[socket.socket, socket.socket]:
    """A fork of the trainer must keep neither end: their closing is how each side sees the other go."""
    with _forking:
        ends = channel.pair()
        _sockets[:] = [*(each for each in _sockets if each()), *map(weakref.ref, ends)]
    return ends


class SupervisorLink:
    """The trainer's one supervisor. It lives while any pipeline does.

    Only its users refer to it, so it is also freed with a user that Ctrl-C kept from calling `release`.
    """

    _current: Callable[[], SupervisorLink | None] = staticmethod(lambda: None)
    _lock = threading.RLock()

    def __init__(self) -> None:
        ours, theirs = private_pair()
        try:
            with theirs:
                fd = theirs.fileno()
                self.process = Child.spawn("mdpipe._runtime.supervisor.main", [fd, os.getpid()], [fd])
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
