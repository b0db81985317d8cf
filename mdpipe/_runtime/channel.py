"""Messages between two of our processes, over one end of a socket pair that has no address.

A frame is a uint32 length and a pickle. Descriptors travel beside the frame that they belong to.

macOS may empty a socket that is in flight once its sender has closed it (bpo-14669). There, and with
MDPIPE_PORTABLE=1, a sender keeps its descriptors open until the receiver acknowledges them.
"""

from __future__ import annotations

import array
import errno
import os
import pickle
import select
import socket
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_READ_BYTES = 1 << 16
_MAX_FDS = 16
# Plain ints: an operation on the socket module's flags costs as much as the system call.
_QUIET = int(getattr(socket, "MSG_NOSIGNAL", 0))  # the host may have restored SIGPIPE's default
_DONT_WAIT, _TRUNCATED = int(socket.MSG_DONTWAIT), int(socket.MSG_CTRUNC)
_RIGHTS_BYTES = socket.CMSG_SPACE(4 * _MAX_FDS)
# The codes of frames that are the channel's own.
_ACK, _ACK_BY_FRAME, _ACK_BY_PIPE = -1, -2, -3


def _framed(code: int, fields: tuple[Any, ...] = ()) -> bytes:
    data = pickle.dumps((code, fields), 5)
    return len(data).to_bytes(4, "little") + data


def _needs_acks() -> bool:
    portable = os.environ.get("MDPIPE_PORTABLE", "").strip().lower() in ("1", "true", "on", "yes")
    return portable or sys.platform != "linux"


def _close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


class Closed(Exception):
    """The other end has gone, and all that it sent has been read."""


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.settimeout(None)  # whatever the host's default is
    return ends


class Channel:
    """Messages are named tuples of the classes given; both ends must list the same ones.

    An end either waits, in `send` and `receive`, or never does, with `post` and `poll`.
    """

    def __init__(self, sock: socket.socket, classes: Sequence[type], carries_fds: bool = False) -> None:
        self.socket = sock
        self.fds: deque[int] = deque()
        self._classes = classes
        self._codes = {cls: code for code, cls in enumerate(classes)}
        self._carries_fds = carries_fds
        self._received = bytearray()
        self._messages: deque[Any] = deque()
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()
        self._unacknowledged: deque[list[int]] = deque()
        self._blocking = True

    def _send(self, data: bytes | memoryview, fds: Sequence[int], flags: int) -> int:
        if not fds:
            return self.socket.send(data, flags | _QUIET)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))]
        while True:
            try:
                return self.socket.sendmsg([data], rights, flags | _QUIET)
            except OSError as error:
                if error.errno != errno.EMSGSIZE:  # how macOS says that the descriptors do not fit yet
                    raise
                if not self._blocking:
                    raise BlockingIOError from None
            poller = select.poll()
            poller.register(self.socket, select.POLLOUT)
            poller.poll()

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        """Blocks until it is sent. If the peer has gone, a read says so, once its messages are read."""
        frame = _framed(self._codes[type(message)], message[:])
        if not fds or not _needs_acks():
            self._send_all(frame, fds)
            return
        # The answer comes through a pipe, so that waiting for it takes no message off the socket.
        answer, theirs = os.pipe()
        try:
            try:
                self._send_all(frame + _framed(_ACK_BY_PIPE), [*fds, theirs])
            finally:
                os.close(theirs)
            os.read(answer, 1)  # empty if the peer has gone
        finally:
            os.close(answer)

    def _send_all(self, frame: bytes, fds: Sequence[int]) -> None:
        try:
            sent = self._send(frame, fds, 0)
            if sent < len(frame):
                self.socket.sendall(frame[sent:], _QUIET)
        except ConnectionError:
            pass

    def post(self, message: Any, fds: Sequence[int] = ()) -> bool:
        """Never blocks. False means that `flush` must be called when the socket is writable."""
        if self._blocking:  # on a blocking socket, macOS ignores MSG_DONTWAIT when it sends
            self._blocking = False
            self.socket.setblocking(False)
        frame, sent = _framed(self._codes[type(message)], message[:]), 0
        if not fds and not self._unsent:
            try:
                sent = self.socket.send(frame, _DONT_WAIT | _QUIET)
            except (BlockingIOError, ConnectionError):
                pass
            if sent == len(frame):
                return True
        elif fds and _needs_acks():
            frame += _framed(_ACK_BY_FRAME)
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
            if fds and _needs_acks():
                self._unacknowledged.append(fds)
            else:
                _close_all(fds)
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
        if code >= 0:
            self._messages.append(tuple.__new__(self._classes[code], fields))
        elif code == _ACK:
            _close_all(self._unacknowledged.popleft())
        elif code == _ACK_BY_FRAME:
            self._send_all(_framed(_ACK), ())
        else:
            answer = self.fds.pop()  # the last one, since its sender is still waiting
            with suppress(BrokenPipeError):
                os.write(answer, b"\0")
            os.close(answer)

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
        for fds in (self.fds, *(fds for _, fds in self._unsent), *self._unacknowledged):
            _close_all(fds)
        self.fds.clear()
        self._unsent.clear()
        self._unacknowledged.clear()
