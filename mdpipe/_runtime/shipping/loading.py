"""Loading what `packing` has packed, in a template or a remote worker."""

from __future__ import annotations

import io
import linecache
import mmap
import pickle
import struct
from typing import Any

from mdpipe._plan.plan import Plan
from mdpipe._runtime.processes import page_up
from mdpipe._runtime.shipping.state import Snapshot
from mdpipe._shm import objects


class Package:
    """The snapshot is restored first, since loading the ops imports their modules."""

    def __init__(self, view: memoryview) -> None:
        (count,) = struct.unpack_from("<Q", view)
        (size,) = struct.unpack("<Q", view[-8:])
        self._snapshot = view[-8 - size : -8]
        self._parts, at = [], 8 + 8 * count
        for size in struct.unpack_from(f"<{count}Q", view, 8):
            self._parts.append(view[page_up(at) : page_up(at) + size])
            at = page_up(at) + size

    @classmethod
    def mapped(cls, fd: int) -> Package:
        """Buffers are mapped copy-on-write: all workers share them, and an edit stays in its process."""
        return cls(memoryview(mmap.mmap(fd, 0, flags=mmap.MAP_PRIVATE)))

    def snapshot(self) -> Snapshot | None:
        snapshot: Snapshot | None = pickle.loads(self._snapshot)
        return snapshot

    def ops(self) -> tuple[Plan, list[Any]]:
        unpickler = pickle.Unpickler(io.BytesIO(self._parts[0]), buffers=self._parts[1:])
        plan, ops = unpickler.load()
        classes, cells = unpickler.load()
        for token, cls in classes.items():
            objects.share_class(cls, token)
        linecache.cache.update(cells)
        return plan, ops
