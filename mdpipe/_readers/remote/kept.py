"""Remote bytes in a local folder, in blocks, so that any later range finds them."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from mdpipe._store.blobs import BlobStore

BLOCK_BYTES = 2**19


class Kept:
    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._is_full = False

    def read(self, name: str, size: int, start: int, stop: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """`name` must change when the object does."""
        offsets = range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES)
        blocks = {offset: self._blobs.get(f"{name} {offset}") for offset in offsets}
        parts = []
        for is_missing, run in itertools.groupby(offsets, lambda offset: blocks[offset] is None):
            if not is_missing:
                parts += [memoryview(blocks[at] or b"")[max(0, start - at) : stop - at] for at in run]
                continue
            missing = list(run)
            first, end = missing[0], min(missing[-1] + BLOCK_BYTES, size)
            if self._is_full:
                parts.append(memoryview(fetch(max(first, start), min(end, stop))))
                continue
            data = fetch(first, end)
            for at in missing:
                if not self._blobs.put(f"{name} {at}", data[at - first : at - first + BLOCK_BYTES]):
                    self._is_full = True
            parts.append(memoryview(data)[max(0, start - first) : stop - first])
        return b"".join(parts)
