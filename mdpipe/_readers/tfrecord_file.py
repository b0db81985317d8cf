"""The framing of a TFRecord file.

A record is its length (8 bytes), a check of the length (4), the payload, and a check of the payload (4).
"""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import os
import zlib
from array import array
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from mdpipe._readers.files import DataFile

HEAD, TAIL = 12, 4
MAX_RECORD_BYTES = 2**31  # which is also protobuf's limit
_WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}
_BUFFER_BYTES = 2**16


def masked(crc: Any) -> Any:
    """The check that is stored for a CRC-32C, or for an array of them."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(maxsize=4096)
def length_in(head: bytes) -> int | None:
    """The length of the payload, or None if its check fails."""
    is_sound = len(head) == HEAD and masked(google_crc32c.value(head[:8])) == int.from_bytes(
        head[8:], "little"
    )
    return int.from_bytes(head[:8], "little") if is_sound else None


def are_sound(records: list[bytes]) -> NDArray[np.bool_]:
    """Whether each record's payload passes its check."""
    crc = google_crc32c.value
    # The library takes no memoryview, and a slice of a large record would be a copy.
    whole = (
        record if len(record) < _BUFFER_BYTES // 8 else np.frombuffer(record, np.uint8) for record in records
    )
    found = np.array([crc(each[HEAD:-TAIL]) for each in whole], np.uint64)
    sound: NDArray[np.bool_] = masked(found) == np.frombuffer(b"".join([r[-TAIL:] for r in records]), "<u4")
    return sound


def compression_of(head: bytes) -> str:
    """By a file's first bytes. A record's length may look like either signature, so it is tried first."""
    if length_in(head[:HEAD]) is not None or len(head) < 2:
        return ""
    is_zlib = head[0] & 0x8F == 8 and not int.from_bytes(head[:2], "big") % 31
    return "GZIP" if head.startswith(b"\x1f\x8b") else "ZLIB" if is_zlib else ""


class _Inflated(io.RawIOBase):
    """The standard library has no file object for zlib's own format."""

    def __init__(self, raw: IO[bytes], bits: int) -> None:
        self._raw, self._bits, self._inflater = raw, bits, zlib.decompressobj(bits)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self._inflater.eof:  # Files that were joined hold several streams.
                if not (data := self._inflater.unused_data or self._raw.read(_BUFFER_BYTES)):
                    return 0
                self._inflater = zlib.decompressobj(self._bits)
            else:
                data = self._inflater.unconsumed_tail or self._raw.read(_BUFFER_BYTES)
            if content := self._inflater.decompress(data, len(buffer)):
                buffer[: len(content)] = content
                return len(content)
            if not data and not self._inflater.eof:
                raise zlib.error("it is cut short")


@contextlib.contextmanager
def opened(file: DataFile, compression: str, start: int = 0) -> Iterator[IO[bytes]]:
    with file.open() as raw:
        raw.seek(start)
        yield (
            io.BufferedReader(_Inflated(raw, _WINDOW_BITS[compression]), _BUFFER_BYTES)
            if compression
            else raw
        )


def place(file: DataFile, offset: int, compression: str) -> str:
    return f"the record at byte {offset} of {file.path}{' (once inflated)' if compression else ''}"


def records(
    stream: IO[bytes], file: DataFile, offset: int, compression: str, heads_only: bool = False
) -> Iterator[tuple[int, bytes]]:
    """Where each record ends, and its bytes. A bad length hides all that follows, so it is a ValueError."""
    read, seeks = stream.read, heads_only and not compression and not file.remote
    try:
        while head := read(HEAD):
            if (length := length_in(head)) is None:
                what = "is cut short" if len(head) < HEAD else "has a length that fails its CRC"
                doubt = "; is it a TFRecord file, and is compression_type right?" if not offset else ""
                raise ValueError(f"{place(file, offset, compression)} {what}{doubt}")
            end = offset + HEAD + length + TAIL
            if length >= MAX_RECORD_BYTES:
                limit = f"has {length} bytes; the limit is {MAX_RECORD_BYTES - 1}"
                raise ValueError(f"{place(file, offset, compression)} {limit}")
            if seeks:
                is_whole = stream.seek(length + TAIL, os.SEEK_CUR) <= file.size
            else:
                head += read(length + TAIL)
                is_whole = len(head) == end - offset
            if not is_whole:
                raise ValueError(f"{place(file, offset, compression)} is cut short")
            yield end, head
            offset = end
    except zlib.error as error:
        where = f"{file.path} cannot be inflated as {compression} beyond byte {offset} of its content"
        raise ValueError(f"{where}: {error}") from None


def scan(compression: str, file: DataFile) -> Any:
    """For the index: the bounds of the records, or just their number if the file is compressed."""
    bounds = array("q", [0])
    with opened(file, compression) as stream:
        bounds.extend(end for end, _ in records(stream, file, 0, compression, heads_only=True))
    file.check()
    return len(bounds) - 1 if compression else bounds


def from_dali(file: DataFile) -> NDArray[np.int64] | None:
    """The bounds in the index that `tfrecord2idx` writes: a line a record, with its start and its size."""
    name = os.path.basename(file.path)
    for stem in dict.fromkeys([name, os.path.splitext(name)[0]]):
        if (index := file.beside(f"{stem}.idx")) is not None:
            with contextlib.suppress(ValueError, OverflowError):
                starts, sizes = np.array(index.read(0, index.size).split(), np.int64).reshape(-1, 2).T
                bounds = np.concatenate([[0], sizes.cumsum()])
                is_sane = ((sizes >= HEAD + TAIL) & (sizes <= file.size)).all()
                if is_sane and (starts == bounds[:-1]).all() and bounds[-1] == file.size:
                    return bounds
            logging.getLogger("mdpipe").warning("passed over %s: it does not fit %s", index.path, name)
    return None
