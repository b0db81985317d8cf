"""What a user's objects hold that needs care when the ops run without having been pickled."""

from __future__ import annotations

import socket
import subprocess
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from mdpipe._ops.op import Op
from mdpipe._runtime.shipping.pickling import is_pipe_end
from mdpipe._seeding.reach import reachable
from mdpipe._shm import objects

_LOCKS = type(threading.Lock()), type(threading.RLock())


def _held_by(ops: Iterable[Op]) -> Iterator[Any]:
    return reachable(code for op in ops for code in op.user_code())


def locks(ops: Iterable[Op]) -> list[Any]:
    return [value for value in _held_by(ops) if type(value) in _LOCKS]


def share_classes(ops: Iterable[Op]) -> None:
    """Let rows hold instances of the trainer's own classes, also where those cannot be imported."""
    for value in _held_by(ops):
        if isinstance(value, type) and (value.__module__ == "__main__" or "<" in value.__qualname__):
            objects.share_class(value)


def _carries_replies(value: Any) -> bool:
    if issubclass(type(value), socket.socket):
        return bool(value.fileno() >= 0)
    if issubclass(type(value), subprocess.Popen):
        return value.stdout is not None and not value.stdout.closed
    return is_pipe_end(value) and value.readable and value.writable and not value.closed


def connection_of(op: Op) -> Any:
    """An open connection that all workers would share, or None."""
    return next(filter(_carries_replies, reachable(op.user_code())), None)
