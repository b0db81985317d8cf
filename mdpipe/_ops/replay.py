"""The check that a source which is read again, to find its place, gives the rows that it gave before."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

from mdpipe._shm.builder import as_array

OTHER_ROWS = "it gave other rows when it was run again, so its place cannot be found"


def digest(values: Iterable[Any], running: int = 0) -> int:
    """Of the start of a row's arrays and text. Saved states hold the result, so it must never change."""
    for value in values:
        for part in value.values() if isinstance(value, dict) else [value]:
            array = as_array(part)
            if isinstance(part, str | bytes):
                running = zlib.crc32(ascii(part[:4096]).encode(), running)
            elif array is not None and array.dtype.kind in "biufcU" and array.dtype.itemsize != 16:
                running = zlib.crc32(array.flat[:4096].tobytes(), running)
    return running
