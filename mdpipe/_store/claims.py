"""Jobs that fill one store say which rows they have begun, so that others wait and do not repeat them.

A claim is only advice. Its job holds a lock of the kernel's while any of its workers computes, and is waited
for only while it mostly does. So a job that is killed, or whose trainer is slow, holds no other back.
"""

from __future__ import annotations

import contextlib
import fcntl
import secrets
import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mdpipe._store.file import try_lock
from mdpipe._store.rows import MISS, Ids, RowStore, Stamps, read_table, write_table

_MAX_AGE_MS = 10_000  # a job that is stopped or stuck still holds its lock
_MAX_CREDIT_S = 0.2  # waiting for a job that computes earns credit, and for an idle one spends it
_IDLE_COST = 2
_POLL_S = 0.005


class Claims:
    """Make it before the workers fork: they are one job. A claim is its job's number, and a time."""

    def __init__(self) -> None:
        self._job = 1 + secrets.randbits(30)  # also the byte that it locks
        self._credit_s = _MAX_CREDIT_S

    def take(self, store: RowStore, ids: Ids, stamps: Stamps) -> NDArray[np.uint8]:
        """What `find` gives once no other job is worth waiting for. The misses are then this job's."""
        while True:
            found = store.find(ids, stamps)
            try:
                if not len(missing := ids[found == MISS]) or store.file.is_full():
                    return found
                with store.file.turn() as fd:
                    now, claims = time.time_ns() // 10**6, read_table(fd, store.claims_at, missing)
                    is_fresh = np.abs(now - claims[:, 1].astype(np.int64)) < _MAX_AGE_MS
                    others = set(claims[is_fresh, 0].tolist()) - {self._job}
                    if not others or self._credit_s < 0:
                        own = np.full((len(missing), 2), [self._job, now], np.uint64)
                        write_table(fd, store.claims_at, missing, own)
                        self._credit_s = max(self._credit_s, 0) if others else _MAX_CREDIT_S
                        return found
                is_busy = all(_computes(fd, job % 2**31 or 1) for job in others)
            except OSError:
                return found
            self._credit_s = min(self._credit_s + _POLL_S * (1 if is_busy else -_IDLE_COST), _MAX_CREDIT_S)
            if self._credit_s >= 0:
                time.sleep(_POLL_S)

    def give_up(self, store: RowStore, ids: Ids) -> None:
        """For rows that have failed."""
        with contextlib.suppress(OSError):
            write_table(store.file.fd, store.claims_at, ids, np.zeros((len(ids), 2), np.uint64))

    @contextlib.contextmanager
    def computing(self, store: RowStore) -> Iterator[None]:
        file = None
        with contextlib.suppress(OSError):
            try_lock((file := store.file.opened()).fileno(), fcntl.LOCK_SH, self._job)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if file is not None:
                    fcntl.lockf(file, fcntl.LOCK_UN, 1, self._job)


def _computes(fd: int, job: int) -> bool:
    if is_free := try_lock(fd, fcntl.LOCK_EX, job):
        fcntl.lockf(fd, fcntl.LOCK_UN, 1, job)
    return not is_free
