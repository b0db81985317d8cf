"""A worker's side of the tuner's cache of decoded images. `supervisor/image_cache.py` gives out its space.

An image is known by a hash of its file's bytes, so it is right whatever the source, and a changed file is a
miss. The cache is a table of buckets, and then the images, each followed by a trailer that names it.

Nothing is locked. An image and its trailer are one write, and the bucket is written after that, so a killed
worker leaves nothing that can be found. Pixels are copied out and the trailer is then read again, so the
supervisor may cut the file short at any time. Two workers that race for a bucket lose one image.
"""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from time import thread_time

import numpy as np

from mdpipe._kernels.step import U8, Array
from mdpipe._schedule.task import CacheGrant, DecodeTotals
from mdpipe._shm.segment import BUCKET_BYTES, CACHE_OFFSET

_BUCKET = struct.Struct(f"<{BUCKET_BYTES // 8}Q")  # each is a trailer's offset and, below it, a tag
_TAG_BITS = 16
_TRAILER = struct.Struct("<II16s")  # height, width, and a hash of those and the key

WHOLE = slice(None)


class _Running(threading.local):
    cache: ImageCache | None = None


running = _Running()
# A process that user code forks must not write into the worker's space.
os.register_at_fork(after_in_child=lambda: vars(running).clear())


def _hash(data: bytes | memoryview) -> bytes:
    import xxhash

    return xxhash.xxh3_128_digest(data)


class ImageCache:
    """For one task. Without a grant it only measures, which tells the tuner what a cache would save."""

    def __init__(self, fd: int, grant: CacheGrant | None) -> None:
        self._fd, self._grant = fd, grant
        self._decoded = self._decoded_bytes = self._hits = self._stored_bytes = 0
        self._decode_s = self._hit_s = self._store_s = 0.0

    def totals(self) -> DecodeTotals | None:
        if self._grant is None and not self._decoded:
            return None
        decoded = self._decoded, self._decode_s, self._decoded_bytes
        return DecodeTotals(*decoded, self._hits, self._hit_s, self._stored_bytes, self._store_s)

    def fetch(self, data: memoryview, recipe: str, decode: Callable[[], Array]) -> Array:
        """What `decode` gives. `recipe` names whatever it does besides decoding."""
        began_s, key = thread_time(), self._key(data, recipe)
        if (pixels := self._find(key, WHOLE, began_s)) is None:
            pixels = decode()
            self._count(pixels.nbytes, began_s)
            self._store(key, pixels, thread_time())
        return pixels

    def fetch_part(
        self,
        data: memoryview,
        nbytes: int,
        area: tuple[slice, slice],
        decode: Callable[[], Array],
        decode_area: Callable[[], Array] | None,
    ) -> Array:
        """An area of an image of `nbytes`. `decode_area` is a quicker way to it, if there is one."""
        began_s, key = thread_time(), self._key(data, "")
        if (lines := self._find(key, area[0], began_s)) is not None:
            return lines[:, area[1]]
        if decode_area is None or self._has_room(nbytes):
            try:
                pixels = decode()
            except ValueError:  # the damage may lie outside the area
                if decode_area is None:
                    raise
            else:
                self._count(nbytes, began_s)
                self._store(key, pixels, thread_time() if decode_area is None else began_s)
                return pixels[area]
        pixels = decode_area()
        self._count(nbytes, began_s)
        return pixels

    def _count(self, nbytes: int, began_s: float) -> None:
        self._decoded += 1
        self._decoded_bytes += nbytes + _TRAILER.size
        self._decode_s += thread_time() - began_s

    def _key(self, data: memoryview, recipe: str) -> bytes:
        return b"" if self._grant is None else _hash(_hash(data) + recipe.encode())

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._fd, size, CACHE_OFFSET + offset).ljust(size, b"\0")

    def _bucket(self, key: bytes, grant: CacheGrant) -> tuple[int, int, tuple[int, ...]]:
        """Its offset, the key's tag, and its contents."""
        number, tag = divmod(int.from_bytes(key, "little"), 1 << _TAG_BITS)
        offset = number % grant.buckets * BUCKET_BYTES
        return offset, tag, _BUCKET.unpack(self._read(offset, BUCKET_BYTES))

    def _find(self, key: bytes, lines: slice, began_s: float) -> Array | None:
        if (grant := self._grant) is None:
            return None
        _, tag, places = self._bucket(key, grant)
        for offset, found_tag in (divmod(place, 1 << _TAG_BITS) for place in places if place):
            if found_tag != tag or offset >= grant.end:
                continue
            trailer = self._read(offset, _TRAILER.size)
            height, width, _ = _TRAILER.unpack(trailer)
            if trailer != _trailer(key, height, width):
                continue
            top, bottom, _ = lines.indices(height)
            pixels = np.empty((max(0, bottom - top), width, 3), U8)
            count = os.preadv(self._fd, [pixels.data], CACHE_OFFSET + offset - (height - top) * width * 3)
            if count == pixels.nbytes and self._read(offset, _TRAILER.size) == trailer:
                self._hits += 1
                self._hit_s += thread_time() - began_s
                return pixels
        return None

    def _has_room(self, nbytes: int) -> bool:
        return self._grant is not None and self._stored_bytes + nbytes + _TRAILER.size <= self._grant.room

    def _store(self, key: bytes, pixels: Array, began_s: float) -> None:
        if (grant := self._grant) is None or not self._has_room(pixels.nbytes):
            return
        start, size = grant.start + self._stored_bytes, pixels.nbytes + _TRAILER.size
        self._stored_bytes += size
        parts = np.ascontiguousarray(pixels).data, _trailer(key, pixels.shape[0], pixels.shape[1])
        with suppress(OSError):  # out of memory: the image is decoded again next time
            if os.pwritev(self._fd, parts, CACHE_OFFSET + start) == size:
                offset, tag, places = self._bucket(key, grant)
                free = (at for at, place in enumerate(places) if not place or place % (1 << _TAG_BITS) == tag)
                place = (start + pixels.nbytes) << _TAG_BITS | tag
                at = next(free, tag % len(places))
                os.pwrite(self._fd, place.to_bytes(8, "little"), CACHE_OFFSET + offset + 8 * at)
        self._store_s += thread_time() - began_s


def _trailer(key: bytes, height: int, width: int) -> bytes:
    return _TRAILER.pack(height, width, _hash(b"%d %d %b" % (height, width, key)))
