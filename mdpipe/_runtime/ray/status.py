"""The row that an actor is on, kept in the cluster's key-value store so that it outlives the actor.

Storing it costs a round trip, so that is done only for a task that has killed a worker, or may time out.
"""

from __future__ import annotations

import math
import struct
import time
from typing import Any

from mdpipe._shm.segment import ROW_INDEX, ROW_KEY

_NAMESPACE = "mdpipe"
_STATUS = struct.Struct("<2Q")


def _store() -> Any:
    from ray.experimental import internal_kv

    return internal_kv


def read(name: str) -> tuple[int, ...]:
    return _STATUS.unpack(_store()._internal_kv_get(name, namespace=_NAMESPACE) or bytes(_STATUS.size))


def erase(name: str) -> None:
    _store()._internal_kv_del(name, namespace=_NAMESPACE)


class StoredStatus(list[int]):
    """An actor's status cell. The row's key is set first, then its index, and the key is 0 between rows."""

    def __init__(self, name: str) -> None:
        super().__init__([0, 0])
        self.store_from = math.inf  # on the monotonic clock: earlier rows are not stored
        self._name = name
        self._stored = False

    def __setitem__(self, field: Any, value: Any) -> None:
        super().__setitem__(field, value)
        if field == ROW_INDEX and self[ROW_KEY] and time.monotonic() >= self.store_from:
            _store()._internal_kv_put(self._name, _STATUS.pack(*self), namespace=_NAMESPACE)
            self._stored = True
        elif self._stored and not self[ROW_KEY]:
            erase(self._name)
            self._stored = False
