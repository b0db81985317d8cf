"""Messages between two of our processes, over one end of a socket pair that has no address.

A frame is a uint32 length and a pickle. Descriptors travel beside the frame that they belong to.
"""

from __future__ import annotations

import array
import os
import pickle
import select
import socket
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

_READ_BYTES = 1 << 16
_MAX_FDS = 16
# Plain ints: an operation on the socket module's flags costs as much as the system call.
_QUIET = int(getattr(socket, "MSG_NOSIGNAL", 0))  # the host may have restored SIGPIPE's default
_DONT_WAIT, _TRUNCATED = int(socket.MSG_DONTWAIT), int(socket.MSG_CTRUNC)
_RIGHTS_BYTES = socket.CMSG_SPACE(4 * _MAX_FDS)


class Closed(Exception):
    """The other end has gone, and all that it sent has been read."""


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.settimeout(None)  # whatever the host's default is
    return ends


class Channel:
    """Messages are named tuples of the classes given; both ends must list the same ones."""

    def __init__(self, sock: socket.socket, classes: Sequence[type], carries_fds: bool = False) -> None:
        self.socket = sock
        self.fds: deque[int] = deque()
        self._classes = classes
        self._codes = {cls: code for code, cls in enumerate(classes)}
        self._carries_fds = carries_fds
        self._received = bytearray()
        self._messages: deque[Any] = deque()
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()

    def _frame(self, message: Any) -> bytes:
        data = pickle.dumps((self._codes[type(message)], message[:]), 5)
        return len(data).to_bytes(4, "little") + data

    def _send(self, data: bytes | memoryview, fds: Sequence[int], flags: int) -> int:
        if not fds:
            return self.socket.send(data, flags | _QUIET)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))]
        return self.socket.sendmsg([data], rights, flags | _QUIET)

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        """Blocks until it is sent. A peer that has gone shows at the next read, after its last words."""
        frame = self._frame(message)
        try:
            sent = self._send(frame, fds, 0)
            if sent < len(frame):
                self.socket.sendall(frame[sent:], _QUIET)
        except ConnectionError:
            pass

    def post(self, message: Any, fds: Sequence[int] = ()) -> bool:
        """Never blocks. False means that `flush` must be called when the socket is writable."""
        frame, sent = self._frame(message), 0
        if not fds and not self._unsent:
            try:
                sent = self.socket.send(frame, _DONT_WAIT | _QUIET)
            except (BlockingIOError, ConnectionError):
                pass
            if sent == len(frame):
                return True
        self._unsent.append((memoryview(frame)[sent:], [os.dup(fd) for fd in fds]))
        return self.flush()

    def flush(self) -> bool:
        while self._unsent:
            data, fds = self._unsent[0]
            try:
                sent = self._send(data, fds, _DONT_WAIT)
            except BlockingIOError:
                return False
            except ConnectionError:
                sent = len(data)
            for fd in fds:
                os.close(fd)
            if sent < len(data):
                self._unsent[0] = data[sent:], []
            else:
                self._unsent.popleft()
        return True

    def _read(self, flags: int) -> None:
        try:
            if self._carries_fds:
                data, rights, status, _ = self.socket.recvmsg(_READ_BYTES, _RIGHTS_BYTES, flags)
                for _, _, packed in rights:
                    for fd in array.array("i", packed):
                        os.set_inheritable(fd, False)
                        self.fds.append(fd)
                if status & _TRUNCATED:
                    raise OSError("too many open files to receive another; raise `ulimit -n`")
            else:
                data = self.socket.recv(_READ_BYTES, flags)
        except BlockingIOError:
            return
        except ConnectionResetError:
            return  # this can come before the peer's last message; the next read tells
        if not data:
            raise Closed
        received = self._received
        if not received and len(data) == 4 + int.from_bytes(data[:4], "little"):  # as it nearly always is
            self._parse(data[4:])
            return
        received += data
        while len(received) >= 4 and len(received) >= (end := 4 + int.from_bytes(received[:4], "little")):
            self._parse(received[4:end])
            del received[:end]

    def _parse(self, data: bytes | bytearray) -> None:
        code, fields = pickle.loads(data)
        self._messages.append(tuple.__new__(self._classes[code], fields))

    def receive(self) -> Any:
        while not self._messages:
            self._read(0)
        return self._messages.popleft()

    def wait(self, deadline: float) -> bool:
        """Whether a whole message is there by a time on the monotonic clock."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        while not self.poll():
            if (left_s := deadline - time.monotonic()) <= 0:
                return False
            poller.poll(1000 * min(left_s, 3600))
        return True

    def poll(self) -> deque[Any]:
        """The queue of whole messages, after one read that does not block. The caller empties it."""
        if not self._messages:
            self._read(_DONT_WAIT)
        return self._messages

    def close(self) -> None:
        self.socket.close()
        for fd in [*self.fds, *(fd for _, fds in self._unsent for fd in fds)]:
            os.close(fd)
        self.fds.clear()
        self._unsent.clear()
