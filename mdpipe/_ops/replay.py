"""Bringing a user's iterable back to its place: by its own state, or by reading it again and checking it."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable
from typing import Any

from mdpipe._shm.builder import as_array

OTHER_ROWS = "it gave other rows when it was run again, so its place cannot be found"
_MAX_ELEMENTS = 4096


def has_state(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def _first_bytes(value: Any) -> bytes:
    kind = type(value)
    try:  # the bytes that an array of them would have, at a fraction of the cost
        if kind is int or kind is float:
            return struct.pack("q" if kind is int else "d", value)
        if kind is list and len(value) <= _MAX_ELEMENTS and set(map(type, value)) == {int}:
            return struct.pack(f"{len(value)}q", *value)
    except struct.error:  # beyond int64
        pass
    if isinstance(value, (str, bytes)):
        return ascii(value[:_MAX_ELEMENTS]).encode()
    array = as_array(value)
    if array is None or array.dtype.kind not in "biufcU" or array.dtype.itemsize == 16:
        return b""
    return (array.ravel() if array.flags.c_contiguous else array.flat)[:_MAX_ELEMENTS].tobytes()


def digest(values: Iterable[Any], running: int = 0) -> int:
    """A checksum of the start of a row's arrays and text. Saved states hold it, so it must never change."""
    for value in values:
        for part in value.values() if isinstance(value, dict) else [value]:
            running = zlib.crc32(_first_bytes(part), running)
    return running
