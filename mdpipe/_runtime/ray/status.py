"""The row that an actor is on, kept in the cluster's key-value store so that it outlives the actor.

A note costs a round trip, so notes are made only for a task that has killed a worker, or may time out.
"""

from __future__ import annotations

import math
import struct
import time
from typing import Any

_NAMESPACE = "mdpipe"
_NOTE = struct.Struct("<2Q")


def _store() -> Any:
    from ray.experimental import internal_kv

    return internal_kv


def read(name: str) -> tuple[int, ...]:
    return _NOTE.unpack(_store()._internal_kv_get(name, namespace=_NAMESPACE) or bytes(_NOTE.size))


def erase(name: str) -> None:
    _store()._internal_kv_del(name, namespace=_NAMESPACE)


class StoredStatus(list[int]):
    """A job's seat: the row's key is set first, then its index, and the key is 0 between rows."""

    def __init__(self, name: str) -> None:
        super().__init__([0, 0])
        self.note_from = math.inf
        self._name = name
        self._noted = False

    def __setitem__(self, cell: Any, value: Any) -> None:
        super().__setitem__(cell, value)
        if cell and self[0] and time.monotonic() >= self.note_from:
            _store()._internal_kv_put(self._name, _NOTE.pack(*self), namespace=_NAMESPACE)
            self._noted = True
        elif self._noted and not self[0]:
            erase(self._name)
            self._noted = False
