"""What a user's objects hold that does not survive a fork of the trainer as it is."""

from __future__ import annotations

import socket
import subprocess
import threading
from collections.abc import Iterable
from typing import Any

from mdpipe._runtime.shipping.pickling import is_pipe_end
from mdpipe._seeding.seeder import reachable

_LOCKS = type(threading.Lock()), type(threading.RLock())


def locks(ops: Iterable[Any]) -> list[Any]:
    return [
        value for value in reachable(code for op in ops for code in op.user_code()) if type(value) in _LOCKS
    ]


def _carries_replies(value: Any) -> bool:
    if issubclass(type(value), socket.socket):
        return bool(value.fileno() >= 0)
    if issubclass(type(value), subprocess.Popen):
        return value.stdout is not None and not value.stdout.closed
    return is_pipe_end(value) and value.readable and value.writable and not value.closed


def connection_of(op: Any) -> Any:
    """An open connection that all workers would share, or None."""
    return next(filter(_carries_replies, reachable(op.user_code())), None)
