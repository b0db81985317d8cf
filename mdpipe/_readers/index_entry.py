"""The index of one file, as it is stored: a header, and then the bounds of the rows, little-endian."""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

VERSION = 1
_MAGIC = b"mdpipeix"
# The magic, the version, the bytes of a bound (0 if there are none), the rows, the owner, the bounds' CRC.
_FIELDS = struct.Struct("<8sIIQ32sI")
_HEADER_BYTES = _FIELDS.size + 4  # with the CRC of those fields
_MAPPED_FROM_BYTES = 2**18

Bounds = NDArray[np.unsignedinteger[Any]]


@dataclass(frozen=True)
class Entry:
    rows: int
    bounds: Bounds | None
    """Row i lies from `bounds[i]` to `bounds[i + 1]`. None if only the count is known or wanted."""

    @classmethod
    def of(cls, found: Any) -> Entry:
        """From what a scan gave: bounds, or a count."""
        if isinstance(found, int):
            return cls(found, None)
        bounds = np.array(found, "<u4" if found[-1] < 2**32 else "<u8")
        bounds.flags.writeable = False
        return cls(len(bounds) - 1, bounds)

    def encoded(self, owner: str) -> bytes:
        """`owner` is a digest of what was scanned, and how."""
        body, width = (b"", 0) if self.bounds is None else (self.bounds.tobytes(), self.bounds.itemsize)
        fields = _FIELDS.pack(_MAGIC, VERSION, width, self.rows, owner.encode(), zlib.crc32(body))
        return fields + zlib.crc32(fields).to_bytes(4, "little") + body


def _header(data: bytes | mmap.mmap, size: int, owner: str) -> tuple[int, int, int] | None:
    fields = data[: _FIELDS.size]
    if len(data) < _HEADER_BYTES or data[_FIELDS.size : _HEADER_BYTES] != zlib.crc32(fields).to_bytes(
        4, "little"
    ):
        return None
    magic, version, width, rows, found, crc = _FIELDS.unpack(fields)
    is_ours = (magic, version, found) == (_MAGIC, VERSION, owner.encode()) and width in (0, 4, 8)
    return (width, rows, crc) if is_ours and size == _HEADER_BYTES + width * (rows + 1) else None


def decoded(data: bytes | mmap.mmap, owner: str, verify: bool = True) -> Entry | None:
    """None if it is damaged, of another version, or for another file."""
    if (header := _header(data, len(data), owner)) is None:
        return None
    width, rows, crc = header
    if not width:
        return Entry(rows, None)
    bounds = np.frombuffer(data, f"<u{width}", offset=_HEADER_BYTES)
    return None if verify and zlib.crc32(bounds.data) != crc else Entry(rows, bounds)


def load(path: str, owner: str, with_bounds: bool = True, verify: bool = True) -> Entry | None:
    """Large bounds are mapped. That is safe, since an entry is replaced and never rewritten."""
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if not with_bounds:
                header = _header(file.read(_HEADER_BYTES), size, owner)
                return header and Entry(header[1], None)
            if size < _MAPPED_FROM_BYTES:
                return decoded(file.readall(), owner)
            return decoded(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), owner, verify)
    except OSError:
        return None
